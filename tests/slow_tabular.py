"""All of scikit-learn's checks of the tabular estimators, which take some minutes."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from netkiln.sklearn import TabularClassifier, TabularRegressor


@parametrize_with_checks([TabularClassifier(effort=0.02), TabularRegressor(effort=0.02)])
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)
