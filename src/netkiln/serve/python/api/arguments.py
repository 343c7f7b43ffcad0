"""Models' arguments as plain values, converted as Triton's bindings convert them.

Nothing else may be sent to the server, since a NumPy scalar would be marshalled as its bytes.
"""

from typing import Any

import numpy as np


def as_str(value: object) -> str:
    """A name taken from a BYTES tensor is `bytes`."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes | bytearray) else str(value)


def as_int(value: Any) -> int:
    return int(value.item() if isinstance(value, np.ndarray) else value)
