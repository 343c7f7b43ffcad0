"""Errors, as HTTP statuses."""

from netkiln.serve.messages import OverloadError, ServeError, Status

_CODES = {
    Status.INVALID_ARG: 400,
    Status.NOT_FOUND: 404,
    Status.ALREADY_EXISTS: 409,
    Status.UNSUPPORTED: 501,
    Status.UNAVAILABLE: 503,
}


class HttpError(ServeError):
    """For a fault that only HTTP has a status for."""

    def __init__(self, code: int, message: str, *headers: tuple[bytes, bytes]) -> None:
        super().__init__(message)
        self.code, self.headers = code, headers


def code_of(error: ServeError) -> int:
    if isinstance(error, OverloadError):
        return 429
    return error.code if isinstance(error, HttpError) else _CODES.get(error.status, 500)


def too_large(limit: int, subject: str = "the request's body") -> HttpError:
    return HttpError(413, f"{subject} is over the limit of {limit} bytes, which --max-request-bytes sets")
