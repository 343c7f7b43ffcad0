"""The protocol over HTTP."""

from netkiln.serve.internals import require

_PROTOCOL = "uvicorn.protocols.http.httptools_impl"

require("uvicorn", "uvicorn.Server", "capture_signals", "on_tick", "should_exit")
require(
    "uvicorn",
    f"{_PROTOCOL}.HttpToolsProtocol",
    *("_start_asgi_task", "on_body", "on_header", "on_message_begin", "on_message_complete"),
    *("shutdown", "timeout_keep_alive_handler"),
)
require("uvicorn", f"{_PROTOCOL}.RequestResponseCycle", "disconnected", "keep_alive")
