"""Training and prediction on Spark DataFrames, as stages of Spark ML."""

from importlib.util import find_spec

if missing := next((x for x in ("pyspark", "pyarrow", "pandas") if find_spec(x) is None), None):
    raise ModuleNotFoundError(
        f"netkiln.spark needs {missing}: pip install pyspark pandas pyarrow torch", name=missing
    )
if find_spec("py4j") is None:
    raise ModuleNotFoundError(
        "netkiln.spark does not work over Spark Connect, which is all that pyspark-client has. "
        "Install pyspark in its place.",
        name="py4j",
    )

from netkiln.spark.estimator import Estimator
from netkiln.spark.model import Model
from netkiln.spark.tables import table_encoder

__all__ = ["Estimator", "Model", "table_encoder"]
