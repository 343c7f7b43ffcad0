"""The server as a Ray Serve application. Each replica holds the whole repository, and Ray does all the rest."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from netkiln.base.extras import missing_extra

__all__ = ["app"]

_EXTRA = ["ray", "fastapi", "grpc", "orjson", "tritonclient"]  # fastapi tells ray[serve] from plain ray


def app(arguments: Mapping[str, Any]) -> Any:
    """Builds the application, as in `serve run netkiln.serve.cluster:app model_repository=models`."""
    if not all(map(find_spec, _EXTRA)):
        raise missing_extra("ray", "serving on a cluster")
    from netkiln.serve.cluster.arguments import read_arguments
    from netkiln.serve.cluster.replica import bind

    return bind(read_arguments(arguments))
