"""The exceptions of the library."""


class Error(Exception):
    """The base of every error that netkiln raises."""


class ShapeError(Error, ValueError):
    """Axes, sizes or dtypes do not fit an operation."""


class DataError(Error, ValueError):
    """An array holds values that the program cannot take."""


class UsageError(Error, ValueError):
    """An argument, a name or a call is not valid where it stands."""
