"""The protocol's paths, and what each does with the core."""

import base64
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import orjson

from netkiln.serve.config import as_json
from netkiln.serve.core import Core
from netkiln.serve.http.calls import Call, Handler, Reply
from netkiln.serve.http.errors import HttpError
from netkiln.serve.http.inference import Inference
from netkiln.serve.http.reading import member, read_json
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.protocol import descriptions
from netkiln.serve.protocol.parameters import as_flag, load_arguments, no_shared_memory
from netkiln.serve.protocol.tensors import brief

# A name may hold a slash here, so that the core can say what is wrong with it.
_MODEL = r"/v2/models/(?P<name>.+?)(?:/versions/(?P<version>[^/]+))?"
_SHARED_MEMORY = r"/v2/(?:system|cuda)sharedmemory(?:/region/[^/]+)?"


class Routes:
    def __init__(self, core: Core) -> None:
        self._core = core
        table: list[tuple[str, str, Callable[..., Any]]] = [
            ("POST", _MODEL + "/infer", Inference),
            ("GET", _MODEL + "/ready", self._model_ready),
            ("GET", _MODEL + "/config", self._config),
            ("GET", _MODEL + "/stats", self._statistics),
            ("GET", "/v2/models/stats", self._statistics),
            ("GET POST", "/v2/logging|/v2(?:/models/.+)?/trace/setting|/v2/models/.+/generate(?:_stream)?", _absent),
            ("GET", _MODEL, self._model_metadata),
            ("GET", "/v2", self._server_metadata),
            ("GET", "/v2/health/live", _succeed),
            ("GET", "/v2/health/ready", self._ready),
            ("POST", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/(?P<name>.+)/load", self._load),
            ("POST", "/v2/repository/models/(?P<name>.+)/unload", self._unload),
            # Clients tidy up shared memory even when they use none.
            ("GET", _SHARED_MEMORY + "/status", _no_regions),
            ("POST", _SHARED_MEMORY + "/unregister", _succeed),
            ("POST", _SHARED_MEMORY + "/register", no_shared_memory),
        ]
        self._table = [(methods.split(), re.compile(f"(?:{path})/?"), handler) for methods, path, handler in table]
        self.find = lru_cache(maxsize=256)(self._find)

    def _find(self, method: str, path: str) -> Handler:
        for methods, pattern, handler in self._table:
            if match := pattern.fullmatch(path):
                if method not in methods:
                    allowed = ", ".join(methods)
                    raise HttpError(405, f"this path takes {allowed}, not {method}", (b"allow", allowed.encode()))
                names = match.groupdict("")
                return Inference(self._core, **names) if handler is Inference else partial(handler, **names)
        raise ServeError(f"there is nothing at {brief(path)}; the protocol's paths start with /v2", Status.NOT_FOUND)

    async def _ready(self, call: Call) -> Reply:
        if not await self._core.probe():
            raise ServeError("the server is not ready; POST /v2/repository/index gives each model's state")
        return Reply()

    async def _model_ready(self, call: Call, name: str, version: str) -> Reply:
        if not await self._core.catalog.probe_model(name, version):
            raise ServeError(f"model {brief(name)} is not ready")
        return Reply()

    async def _server_metadata(self, call: Call) -> Reply:
        return _json(descriptions.server_metadata())

    async def _model_metadata(self, call: Call, name: str, version: str) -> Reply:
        return _json(descriptions.model_metadata(self._core.catalog, name, version))

    async def _config(self, call: Call, name: str, version: str) -> Reply:
        return _json(as_json(self._core.catalog.find(name, version).config))

    async def _statistics(self, call: Call, name: str = "", version: str = "") -> Reply:
        return _json(descriptions.model_statistics(self._core.catalog, name, version))

    async def _index(self, call: Call) -> Reply:
        return _json(self._core.catalog.index(as_flag("ready", _optional_json(call).get("ready", False))))

    async def _load(self, call: Call, name: str) -> Reply:
        parameters = _control_parameters(call)
        for key, value in parameters.items():
            if key.startswith("file:"):
                try:
                    parameters[key] = base64.b64decode("".join(value.split()), validate=True)
                except (AttributeError, ValueError):
                    raise ServeError(f"parameter {brief(key)} must be a string of base64") from None
        await self._core.control.load(name, *load_arguments(parameters))
        return Reply()

    async def _unload(self, call: Call, name: str) -> Reply:
        dependents = as_flag("unload_dependents", _control_parameters(call).get("unload_dependents", False))
        await self._core.control.unload(name, dependents)
        return Reply()


async def _succeed(call: Call) -> Reply:
    return Reply()


async def _no_regions(call: Call) -> Reply:
    return _json([])


async def _absent(call: Call) -> Reply:
    raise ServeError("this server lacks Triton's trace, logging and generate extensions", Status.UNSUPPORTED)


def _json(document: object) -> Reply:
    return Reply(orjson.dumps(document))


def _optional_json(call: Call) -> dict[str, Any]:
    return read_json(call.body) if call.body.strip() else {}


def _control_parameters(call: Call) -> dict[str, Any]:
    # Any web page can make a browser post to 127.0.0.1, and loading a model runs its code.
    if b"origin" in call.headers:
        raise HttpError(403, "a request with an Origin header, as from a web page, may not load or unload models")
    return dict(member(_optional_json(call), "parameters", dict, {}))
