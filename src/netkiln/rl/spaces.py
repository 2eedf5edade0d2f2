"""Gymnasium's spaces as plain data, which a file can hold and which needs no Gymnasium."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.layers import BestAction

LARGEST = np.finfo("float32").max


class SpaceField(NamedTuple):
    """One array of an observation, at `path` within its dicts and tuples.

    Categories have the number of their values and the first one, for each element. Flags, which
    are 0 or 1, are `binary`.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    binary: bool = False

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path)) or "observation"

    @property
    def is_image(self) -> bool:
        return not self.counts and (
            len(self.shape) == 3 or (len(self.shape) > 1 and self.dtype == "uint8")
        )

    def pick(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise DataError(
                f"The observation has no part {self.name!r}, as its space has."
            ) from None
        return observation


class Spaces(NamedTuple):
    """What an agent knows of its task."""

    fields: tuple[SpaceField, ...]
    action: BestAction

    @staticmethod
    def of(observed: Any, acted: Any) -> Spaces:
        return Spaces(fields_of(observed), action_of(acted))

    def fit(self, other: Spaces) -> bool:
        """Whether they take the same values. How an agent scales those is up to it."""

        def plain(x: Spaces) -> Any:
            fields = [field._replace(binary=False) for field in x.fields]
            return fields, replace(x.action, scaled=False)

        return bool(plain(self) == plain(other))


def gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError:
        raise UsageError("Environments need Gymnasium: pip install gymnasium") from None
    return gymnasium


def fields_of(space: Any) -> tuple[SpaceField, ...]:
    """The arrays of an observation, in the space's own order."""
    fields = tuple(_walk(space, ()))
    if not fields or len({field.name for field in fields}) < len(fields):
        raise UsageError(f"The observation space {space} needs parts, each with a name of its own.")
    return fields


def _walk(space: Any, path: tuple[str | int, ...]) -> Iterator[SpaceField]:
    kinds = gymnasium().spaces
    if isinstance(space, kinds.Dict | kinds.Tuple):
        parts = space.spaces.items() if isinstance(space, kinds.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _walk(part, (*path, key))
    elif isinstance(space, kinds.Discrete | kinds.MultiDiscrete):
        counts = space.n if isinstance(space, kinds.Discrete) else space.nvec
        yield SpaceField(path, _shape(space), "int64", _flat(counts), _flat(space.start))
    elif isinstance(space, kinds.Box | kinds.MultiBinary):
        binary = isinstance(space, kinds.MultiBinary) or (
            space.dtype.kind != "f" and bool((space.low >= 0).all() and (space.high <= 1).all())
        )
        dtype = "uint8" if space.dtype == np.uint8 else "float32"
        yield SpaceField(path, _shape(space), dtype, binary=binary)
    else:
        raise UsageError(
            f"Cannot embed observations of {space!r}. The spaces that work are Box, Discrete, "
            "MultiDiscrete, MultiBinary, Dict and Tuple: convert it with an ObservationWrapper."
        )


def action_of(space: Any) -> BestAction:
    kinds = gymnasium().spaces
    if isinstance(space, kinds.Discrete | kinds.MultiDiscrete):
        counts = space.n if isinstance(space, kinds.Discrete) else space.nvec
        low, high = space.start, space.start + (counts - 1)
    elif isinstance(space, kinds.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    elif isinstance(space, kinds.Box) and space.dtype.kind == "f":
        low, high = space.low, space.high
    else:
        raise UsageError(
            f"No agent acts in {space!r}. The action spaces that work are Discrete, MultiDiscrete, "
            "MultiBinary and a Box of floats: convert it with an ActionWrapper."
        )
    return BestAction(_flat(low), _flat(high), _shape(space), space.dtype.name, scaled=True)


def batch_of(fields: Sequence[SpaceField], observation: Any) -> tuple[list[Array], bool]:
    """An array with rows for each field, and whether the observation was a batch already."""
    observation = _unboxed(observation)
    has_rows = _has_rows(fields[0], observation)
    parts = [list(map(x.pick, observation)) if has_rows else x.pick(observation) for x in fields]
    try:
        shape = np.shape(parts[0])
    except ValueError:
        shape = ()
    batch = shape[:1] if shape and shape[1:] == fields[0].shape else ()
    if batch == (0,):
        raise ShapeError("The batch of observations is empty.")
    arrays = [checked(field, part, batch) for field, part in zip(fields, parts)]
    return (arrays, True) if batch else ([x[None] for x in arrays], False)


def as_array(values: Any) -> Array:
    """Parts that differ in size give an array that holds no numbers."""
    try:
        return np.asarray(_unboxed(values))
    except ValueError:
        return np.empty(len(values), object)


def _unboxed(values: Any) -> Any:
    """A list in place of an array of objects, such as a column of a data frame."""
    is_boxed = hasattr(values, "tolist") and getattr(values, "dtype", None) == np.dtype(object)
    return values.tolist() if is_boxed else values


def _has_rows(field: SpaceField, observation: Any) -> bool:
    """Whether it lists whole dicts or tuples. Else it is one of them, perhaps of batches."""
    if not field.path or not isinstance(observation, list | np.ndarray):
        return False
    try:
        return field.shape == tuple(np.shape(field.pick(observation[0])))
    except (DataError, IndexError, ValueError):
        return False


def checked(field: SpaceField, values: Any, batch: Sequence[int]) -> Array:
    """A copy of a field's values, with the sizes `batch` in front."""
    what = f"The observation {field.name!r}" if field.path else "The observation"
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise ShapeError(
            f"{what} must have the shape {field.shape} of its space, but its parts differ in size."
        ) from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{what} must hold real numbers, but is {reprlib.repr(values)}.")
    if array.shape != (*batch, *field.shape):
        raise ShapeError(
            f"{what} must have the shape {field.shape} of its space, but has "
            f"{array.shape[len(batch) :]}."
        )
    if array.dtype.kind == "f" and not (is_finite := abs(array) <= LARGEST).all():
        raise DataError(
            f"{what} holds {array[~is_finite][0]}, but NaN, infinity and values beyond "
            "float32 cannot be learned from. Mend the environment, or replace such values with "
            "gymnasium.wrappers.TransformObservation."
        )
    with np.errstate(invalid="ignore"):
        copy = array.astype(field.dtype, order="C")
    if field.dtype != "float32" and (field.counts or array.dtype != field.dtype):
        is_wrong = (copy != array).reshape(*batch, -1)
        if field.counts:
            choices = copy.reshape(is_wrong.shape) - field.starts
            is_wrong |= (choices < 0) | (choices >= field.counts)
        if is_wrong.any():
            raise DataError(
                f"{what} holds {array.flat[is_wrong.argmax()]}, which lies outside its space. Mend "
                "the environment, or its observation_space."
            )
    return copy


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(map(int, space.shape))


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())
