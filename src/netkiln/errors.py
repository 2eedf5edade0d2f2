"""The exceptions of the library."""


class Error(Exception):
    """The base of every error that netkiln raises."""


class ShapeError(Error, ValueError):
    """Axes, sizes or dtypes do not fit an operation."""


class DataError(Error, ValueError):
    """An array holds values that the program cannot take."""


class Diverged(DataError):
    """It ends a run where it stands, while other bad data takes the run back."""


class UsageError(Error, ValueError):
    """An argument, a name or a call is not valid where it stands."""


class FormatError(Error, ValueError):
    """A file or a JSON text is damaged, foreign or too new, or names a class that is missing."""


class WorkerError(Error, RuntimeError):
    """Another process of a distributed run failed, died or did not come in time."""


class FileError(Error, OSError):
    """The system could not read or write a file. `errno` tells why."""


class MissingFileError(FileError, FileNotFoundError):
    """A file, or the folder for a new one, does not exist."""
