"""The kinds of an agent's settings, each with its check."""

from typing import Annotated, TypeAlias

from netkiln.errors import UsageError
from netkiln.support.arguments import Rule, real_number, true_or_false, whole_number


def _share(what: str, value: object) -> None:
    if real_number(what, value, 0) > 1:
        raise UsageError(f"{what} must lie between 0 and 1, but is {value!r}.")


def _number_or_pair(what: str, value: object) -> None:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if callable(value) or (isinstance(value, tuple | list) and not is_pair):
        raise UsageError(f"{what} is a number, or a pair (first, last), but is {value!r}.")
    for number in value if isinstance(value, tuple | list) else [value]:
        real_number(what, number, 0)


Flag: TypeAlias = Annotated[bool, Rule(true_or_false)]
Whole: TypeAlias = Annotated[int, Rule(whole_number, least=0)]
Share: TypeAlias = Annotated[float, Rule(_share)]
Scheduled: TypeAlias = Annotated[float | tuple[float, float], Rule(_number_or_pair)]
