"""The errors that bad input causes. Any other exception is a bug in netkiln."""

from enum import StrEnum


class CheckKind(StrEnum):
    """What it means when a check of compiled code fails. A `.kiln` file stores these values."""

    MEMORY = "memory"
    INDEX = "index"
    OTHER = "other"


class Error(Exception):
    """Base of every error that bad input causes."""


class InputError(Error):
    """The arrays or options that were passed do not suit the model."""


class ModelError(Error):
    """The model contradicts itself or its specification."""


class UnsupportedError(Error):
    """The model may be valid, but needs something that netkiln lacks or exceeds a stated limit."""


class CancelledError(Error):
    """The caller stopped the run."""


class FileError(Error):
    """A file cannot be read or written, or is not what it should be."""
