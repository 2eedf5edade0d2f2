"""Training and prediction on Spark DataFrames, as stages of Spark ML."""

from netkiln.errors import UsageError as _UsageError

try:
    import pyarrow as _pyarrow  # noqa: F401
    import pyspark as _pyspark  # noqa: F401
except ImportError as error:
    raise _UsageError(f'netkiln.spark needs {error.name}: pip install "netkiln[spark]".') from None

from netkiln.spark.estimator import Estimator
from netkiln.spark.model import Model

__all__ = ["Estimator", "Model"]
