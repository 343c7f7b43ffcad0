"""netkiln's errors that are also the kinds that PyTorch raises, so that a caller may catch either."""

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.ir import Symbol


class Invalid(ModelError, RuntimeError):
    """An operator's arguments do not fit together."""


class OutOfRange(ModelError, IndexError):
    """An axis or an index does not exist."""


class Missing(UnsupportedError, NotImplementedError):
    """The table lacks an operator, a type or an option."""


class SymbolicSize(Missing):
    """The operator can be lowered once its sizes are numbers. `symbols` has those that are known to be in the way."""

    def __init__(self, message: str, symbols: frozenset[Symbol] = frozenset()) -> None:
        super().__init__(message)
        self.symbols = symbols


@contextmanager
def index_errors() -> Iterator[None]:
    """For where PyTorch blames the indices when shapes do not fit."""
    try:
        yield
    except ModelError as error:
        raise OutOfRange(str(error)) from None
