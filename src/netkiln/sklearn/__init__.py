"""Networks as scikit-learn estimators."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "netkiln.sklearn needs scikit-learn: pip install scikit-learn", name="sklearn"
    )

from netkiln.sklearn.estimators import Classifier, Regressor
from netkiln.sklearn.tabular.estimators import TabularClassifier, TabularRegressor

__all__ = ["Classifier", "Regressor", "TabularClassifier", "TabularRegressor"]
