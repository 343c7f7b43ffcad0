"""Where the server's token comes from."""

import os
import re
from pathlib import Path

from netkiln.base.errors import FileError, InputError


def read_token(path: Path | None) -> str | None:
    """From the file if there is one, and otherwise from the environment."""
    token = os.environ.pop("NETKILN_SERVE_TOKEN", None)  # so that models do not inherit it
    try:
        token = path.read_text("utf-8-sig", errors="replace") if path else token
    except OSError as error:
        raise FileError(f"cannot read the token in {path}: {error.strerror}") from None
    if token is not None and not re.fullmatch(r"[!-~]+", token.strip()):
        raise InputError(f"{path or 'NETKILN_SERVE_TOKEN'} must hold a token: one word of printable ASCII")
    return token and token.strip()
