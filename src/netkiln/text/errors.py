"""Faults in a request for text, with what a server needs to point at them."""

from netkiln.base.errors import InputError


class OptionError(InputError):
    def __init__(self, option: str, message: str) -> None:
        super().__init__(option, message)
        self.option, self.message = option, message

    def __str__(self) -> str:
        return self.message


class ContextError(InputError):
    """A text has more tokens than the model can take."""
