"""Errors in OpenAI's form."""

import orjson

from netkiln.serve.http.errors import code_of
from netkiln.serve.messages import ServeError, TextError

_REASONS = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_OPENAI_NAMES = {"json_schema": "response_format", "template_variables": "chat_template_kwargs"}


def openai_error(error: ServeError) -> bytes:
    code = code_of(error)
    parameter, reason = (error.parameter, error.reason) if isinstance(error, TextError) else ("", "")
    described = {
        "message": error.message.encode(errors="replace").decode(),
        "type": "server_error" if code >= 500 else "rate_limit_error" if code == 429 else "invalid_request_error",
        "param": _OPENAI_NAMES.get(parameter, parameter) or None,
        "code": reason or _REASONS.get(code),
    }
    return orjson.dumps({"error": described})
