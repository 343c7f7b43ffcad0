"""The protocol over HTTP."""

from netkiln.serve.internals import require

_PROTOCOL = "uvicorn.protocols.http.httptools_impl"

require("uvicorn", "uvicorn.Server", "capture_signals", "on_tick", "server_state", "should_exit")
require("uvicorn", _PROTOCOL, "STATUS_LINE")
require(
    "uvicorn",
    f"{_PROTOCOL}.HttpToolsProtocol",
    *("_start_asgi_task", "on_body", "on_message_begin", "on_message_complete", "timeout_keep_alive_handler"),
    *("shutdown", "send_400_response", "config", "cycle", "flow", "loop", "transport"),
)
require(
    "uvicorn",
    f"{_PROTOCOL}.RequestResponseCycle",
    *("disconnected", "keep_alive", "message_event", "more_body", "response_complete", "scope"),
)
require("uvicorn", "uvicorn.protocols.http.flow_control.FlowControl", "pause_reading", "resume_reading", "write_paused")
