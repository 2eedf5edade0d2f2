"""Each library's default model, with the frame in the form that it handles best."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Entry = tuple[Any, Callable[[Any], Any]]
"""An estimator, and what is done to a frame before it."""


def netkiln(x: Any, has_classes: bool) -> Entry:
    from netkiln.sklearn import TabularClassifier, TabularRegressor

    return (TabularClassifier if has_classes else TabularRegressor)(random_state=0), lambda x: x


def hist_gradient_boosting(x: Any, has_classes: bool) -> Entry:
    """It takes up to 255 categories in a column, so the rarest ones become gaps."""
    import pandas as pd
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kept = {name: x[name].value_counts().index[:255] for name in _texts(x)}

    def prepared(x: Any) -> Any:
        known = {name: x[name].where(x[name].isin(own)) for name, own in kept.items()}
        return x.assign(**{name: pd.Categorical(known[name], kept[name]) for name in kept})

    kind = HistGradientBoostingClassifier if has_classes else HistGradientBoostingRegressor
    return kind(random_state=0), prepared


def catboost(x: Any, has_classes: bool) -> Entry:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind, texts = CatBoostClassifier if has_classes else CatBoostRegressor, _texts(x)
    model = kind(cat_features=texts, thread_count=1, verbose=False, allow_writing_files=False)
    return model, lambda x: x.assign(**{name: x[name].fillna("").astype(str) for name in texts})


def realmlp(x: Any, has_classes: bool) -> Entry:
    """It refuses gaps in numbers. Its own advice for AUC is to stop on the unsmoothed loss."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    common = {"device": "cpu", "n_threads": 1, "random_state": 0}
    if has_classes:
        model = RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **common)
    else:
        model = RealMLP_TD_Regressor(**common)
    medians, kinds = x.median(numeric_only=True), dict.fromkeys(_texts(x), "category")
    return model, lambda x: x.fillna(medians).astype(kinds)


def _texts(x: Any) -> list[str]:
    return list(x.select_dtypes(exclude=["number", "bool"]))


MODELS = {
    "netkiln": netkiln,
    "HGB": hist_gradient_boosting,
    "CatBoost": catboost,
    "RealMLP": realmlp,
}
