"""What a request takes from its headers: those that are forwarded as parameters, and the context of a trace."""

import re
from collections.abc import Iterable

from netkiln.serve.core import Core
from netkiln.serve.messages import Request


def take_headers(
    core: Core, request: Request, headers: Iterable[tuple[str, object]], forwarded: re.Pattern[str] | None
) -> None:
    # A text model has no code of the user's to read them, and refuses parameters that it does not know.
    if forwarded and core.catalog.find(request.model, request.version).task:
        forwarded = None
    for name, value in headers:
        if not isinstance(value, str):  # gRPC's binary metadata
            continue
        if forwarded and forwarded.search(name):
            request.parameters[name] = value
        if core.tracing.is_exporting and name.lower() == "traceparent":
            request.trace = value
