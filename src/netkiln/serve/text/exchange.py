"""What the text back ends share: a request's strings, and its way back from their threads."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from netkiln.base.dtypes import Array
from netkiln.base.errors import CancelledError, Error, InputError
from netkiln.serve.messages import Request, Response, ServeError, Status, TextError
from netkiln.serve.protocol.errors import for_client
from netkiln.text.errors import ContextError, OptionError


class Exchange:
    def __init__(self, request: Request, done: Callable[[int], None]) -> None:
        self.request, self._done, self.began_ns = request, done, time.monotonic_ns()

    def respond(self, response: Response) -> None:
        if response.final:
            self._done(time.monotonic_ns() - self.began_ns)
        self.request.respond(response)


def deliver(loop: asyncio.AbstractEventLoop, responses: list[tuple[Exchange, Response]]) -> None:
    """From any thread."""

    def respond() -> None:
        for exchange, response in responses:
            exchange.respond(response)

    if responses and not loop.is_closed():
        loop.call_soon_threadsafe(respond)


def failure(error: Exception) -> Response:
    if isinstance(error, OptionError):
        return Response(error=TextError(str(error), parameter=error.option))
    if isinstance(error, ContextError):
        return Response(error=TextError(str(error), reason="context_length_exceeded"))
    if isinstance(error, CancelledError):
        return Response(error=ServeError(str(error), Status.CANCELLED))
    if isinstance(error, Error) and not isinstance(error, InputError):
        return Response(error=ServeError(str(error), Status.INTERNAL))
    return Response(error=for_client(error, "a request for text").with_traceback(None))


def decoded(name: str, strings: Iterable[bytes]) -> list[str]:
    try:
        return [each.decode() for each in strings]
    except UnicodeDecodeError:
        raise InputError(f"input '{name}' is not UTF-8") from None


def only_value(name: str, array: Array) -> Any:
    if array.size != 1:
        raise InputError(f"input '{name}' takes one value, not {array.size}; send a request for each")
    return decoded(name, array.flat)[0] if array.dtype.hasobject else array.item()


def known_parameters(request: Request, names: Collection[str]) -> dict[str, Any]:
    """An ensemble passes its parameters to all its steps, so only a client's own unknown ones are refused."""
    if not request.callers:
        check_names(request.parameters, names)
    return {name: value for name, value in request.parameters.items() if name in names}


def check_names(given: Iterable[str], names: Collection[str]) -> None:
    if unknown := [name[:100] for name in given if name not in names]:
        raise OptionError(unknown[0], f"there is no option '{unknown[0]}'. The options are {', '.join(names)}.")


def option(options: dict[str, Any], name: str, default: Any) -> Any:
    """It must be of the default's type."""
    value = options.get(name)
    if value is not None and type(value) is not type(default):
        kind = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object", list: "a list"}
        raise OptionError(name, f"{name} must be {kind[type(default)]}")
    return default if value is None else value
