"""The protocol over gRPC."""

from netkiln.serve.internals import require

_CORE = "grpc._cython.cygrpc"

require("grpcio", "grpc.ServerCredentials", "_credentials")
require(
    "grpcio",
    _CORE,
    *("ReceiveCloseOnServerOperation", "ReceiveMessageOperation"),
    *("SendInitialMetadataOperation", "SendMessageOperation", "SendStatusFromServerOperation"),
)
require("grpcio", f"{_CORE}.Call", "cancel", "start_server_batch")
require("grpcio", f"{_CORE}.CompletionQueue", "poll", "shutdown")
require("grpcio", f"{_CORE}.CompletionType", "operation_complete")
require(
    "grpcio",
    f"{_CORE}.Server",
    *("add_http2_port", "cancel_all_calls", "destroy", "register_completion_queue", "request_call"),
    *("shutdown", "start"),
)
