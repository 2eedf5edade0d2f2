"""Parameters in the manner of Spark ML."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from pyspark.ml.param import Param, Params

from netkiln.errors import UsageError
from netkiln.support.arguments import look_up


def parameter(name: str, check: Callable[[str, Any], Any], doc: str) -> Param[Any]:
    """`check` takes the name and a value, and gives the value. It never sees None."""
    return Param(Params._dummy(), name, doc, functools.partial(_checked, check, name))


def _checked(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return None if value is None else check(name, value)


def column_name(what: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{what} must be the name of a column, but is {value!r}.")
    return value


class Columns(Params):
    """What an estimator shares with its model. Each parameter has its getX and setX."""

    featuresCol = parameter("featuresCol", column_name, "the column of the model's input")
    predictionCol = parameter("predictionCol", column_name, "the column to write predictions to")
    probabilityCol = parameter(
        "probabilityCol", column_name, "a column to write the classes' probabilities to"
    )

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in (name for name in dir(cls) if isinstance(getattr(cls, name, None), Param)):
            for verb, method in (("get", Columns._value), ("set", Columns._assigned)):
                setattr(
                    cls, verb + name[0].upper() + name[1:], functools.partialmethod(method, name)
                )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(featuresCol="features", predictionCol="prediction")

    def setParams(self, **values: Any) -> Self:
        """Set parameters by name. None puts one back to its default."""
        known = {param.name: param for param in self.params}
        for name, value in values.items():
            if value is None:
                self.clear(look_up("parameter", name, known))
            else:
                self._set(**{look_up("parameter", name, known).name: value})
        return self

    def _assigned(self, name: str, value: Any) -> Self:
        return self.setParams(**{name: value})

    def _value(self, name: str) -> Any:
        param = self.getParam(name)
        value = self._paramMap.get(param)
        return self._defaultParamMap.get(param) if value is None else value
