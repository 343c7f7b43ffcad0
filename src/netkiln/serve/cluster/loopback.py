"""Ray opens each replica's own port on every interface, even on a node of 127.0.0.1, and has no setting for it."""

import importlib
from typing import Any

from netkiln.serve.internals import mismatch, require

LOOPBACK = "127.0.0.1"
_MODULE, _FUNCTION = "ray.serve._private.replica", "add_port_to_grpc_server"


class LoopbackPatch:
    """To be made in a replica's constructor. Ray opens the port after that, and before the first check of health."""

    def __init__(self) -> None:
        require("ray", _MODULE, _FUNCTION)
        module = importlib.import_module(_MODULE)
        self._add_port, self._was_used = getattr(module, _FUNCTION), False
        setattr(module, _FUNCTION, self._add_local_port)

    def check(self) -> None:
        if not self._was_used:
            raise mismatch("ray", f"does not open a replica's port through {_MODULE}.{_FUNCTION}")

    def _add_local_port(self, server: object, address: str) -> Any:
        self._was_used = True
        return self._add_port(server, f"{LOOPBACK}:{address.rpartition(':')[2]}")
