"""Errors, as gRPC statuses."""

import grpc

from netkiln.serve.messages import ServeError, Status
from netkiln.serve.protocol.errors import for_client

_CODES = {
    Status.UNKNOWN: grpc.StatusCode.UNKNOWN,
    Status.INTERNAL: grpc.StatusCode.INTERNAL,
    Status.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Status.INVALID_ARG: grpc.StatusCode.INVALID_ARGUMENT,
    Status.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Status.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Status.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Status.CANCELLED: grpc.StatusCode.CANCELLED,
}
_MAX_DETAILS = 2000  # bytes. They travel escaped in a header, which clients limit to 8 KiB


class GrpcError(ServeError):
    """For a fault that only gRPC has a status for."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def status_of(error: Exception) -> tuple[grpc.StatusCode, str]:
    told = for_client(error, "a call over gRPC")
    code = grpc.StatusCode.RESOURCE_EXHAUSTED if isinstance(error, MemoryError) else _CODES[told.status]
    details = told.message.encode(errors="replace")
    if len(details) > _MAX_DETAILS:
        details = details[: _MAX_DETAILS // 2] + b" ... " + details[-_MAX_DETAILS // 2 :]
    return error.code if isinstance(error, GrpcError) else code, details.decode(errors="ignore")
