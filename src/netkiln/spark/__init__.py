"""Training and prediction on Spark DataFrames, as stages of Spark ML."""

from importlib.util import find_spec

if missing := next((name for name in ("pyspark", "pyarrow") if find_spec(name) is None), None):
    raise ModuleNotFoundError(
        f'netkiln.spark needs {missing}: pip install "netkiln[spark]".', name=missing
    )

from netkiln.spark.estimator import Estimator, Model

__all__ = ["Estimator", "Model"]
