"""The protocol's paths, and what each does with the core."""

import base64
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import orjson

from netkiln.serve.config import as_json
from netkiln.serve.core import Core
from netkiln.serve.http.aside import read_aside
from netkiln.serve.http.calls import Call, Handler, Reply
from netkiln.serve.http.errors import HttpError
from netkiln.serve.http.generate import generate, generate_stream
from netkiln.serve.http.inference import Inference
from netkiln.serve.http.reading import member, read_json
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.openai.routes import OpenAi
from netkiln.serve.protocol import descriptions
from netkiln.serve.protocol.parameters import as_count, as_flag, load_arguments, no_cuda_memory
from netkiln.serve.protocol.tensors import brief

# A name may hold a slash here, so that the core can say what is wrong with it.
_MODEL = r"/v2/models/(?P<name>.+?)(?:/versions/(?P<version>[^/]+))?"
_SYSTEM_MEMORY = r"/v2/systemsharedmemory(?:/region/(?P<name>[^/]+))?"
_CUDA_MEMORY = r"/v2/cudasharedmemory(?:/region/[^/]+)?"


class Routes:
    def __init__(self, core: Core) -> None:
        self._core = core
        openai = OpenAi(core)
        table: list[tuple[str, str, Callable[..., Any]]] = [
            ("POST", _MODEL + "/infer", Inference),
            ("POST", _MODEL + "/generate", partial(generate, core)),
            ("POST", _MODEL + "/generate_stream", partial(generate_stream, core)),
            ("GET", _MODEL + "/ready", self._model_ready),
            ("GET", _MODEL + "/config", self._config),
            ("GET", _MODEL + "/stats", self._statistics),
            ("GET", "/v2/models/stats", self._statistics),
            ("GET POST", "/v2/logging", self._logging),
            ("GET POST", "/v2(?:/models/(?P<name>.+))?/trace/setting", self._trace_setting),
            ("GET", _MODEL, self._model_metadata),
            ("GET", "/v2", self._server_metadata),
            ("GET", "/v2/health/live", _succeed),
            ("GET", "/v2/health/ready", self._ready),
            ("POST", "/v2/repository/index", self._index),
            ("POST", "/v2/repository/models/(?P<name>.+)/load", self._load),
            ("POST", "/v2/repository/models/(?P<name>.+)/unload", self._unload),
            ("GET", _SYSTEM_MEMORY + "/status", self._regions),
            ("POST", _SYSTEM_MEMORY + "/register", self._register),
            ("POST", _SYSTEM_MEMORY + "/unregister", self._unregister),
            # Clients tidy up CUDA's shared memory even when they use none.
            ("GET", _CUDA_MEMORY + "/status", _no_regions),
            ("POST", _CUDA_MEMORY + "/unregister", _succeed),
            ("POST", _CUDA_MEMORY + "/register", no_cuda_memory),
            ("GET", "/v1/models", openai.models),
            ("GET", "/v1/models/(?P<name>.+?)", openai.model),
            ("POST", "/v1/chat/completions", openai.chat),
            ("POST", "/v1/completions", openai.complete),
            ("POST", "/v1/embeddings", openai.embed),
            ("POST", "/v1/rerank", openai.rerank),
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
        problem = f"there is nothing at {brief(path)}; Triton's paths start with /v2, and OpenAI's with /v1"
        raise ServeError(problem, Status.NOT_FOUND)

    async def _ready(self, call: Call) -> Reply:
        if not await self._core.probe():
            raise ServeError("the server is not ready; POST /v2/repository/index gives each model's state")
        return Reply()

    async def _model_ready(self, call: Call, name: str, version: str) -> Reply:
        if not await self._core.catalog.probe_model(name, version):
            raise ServeError(f"model {brief(name)} is not ready")
        return Reply()

    async def _server_metadata(self, call: Call) -> Reply:
        return _json(descriptions.server_metadata(self._core.regions.is_allowed))

    async def _model_metadata(self, call: Call, name: str, version: str) -> Reply:
        return _json(descriptions.model_metadata(self._core.catalog, name, version))

    async def _config(self, call: Call, name: str, version: str) -> Reply:
        return _json(as_json(self._core.catalog.find(name, version).config))

    async def _statistics(self, call: Call, name: str = "", version: str = "") -> Reply:
        return _json(descriptions.model_statistics(self._core.catalog, name, version))

    async def _index(self, call: Call) -> Reply:
        return _json(self._core.catalog.index(as_flag("ready", (await _optional_json(call)).get("ready", False))))

    async def _load(self, call: Call, name: str) -> Reply:
        parameters = await _control_parameters(call)
        for key, value in parameters.items():
            if key.startswith("file:"):
                try:
                    parameters[key] = base64.b64decode("".join(value.split()), validate=True)
                except (AttributeError, ValueError):
                    raise ServeError(f"parameter {brief(key)} must be a string of base64") from None
        await self._core.control.load(name, *load_arguments(parameters))
        return Reply()

    async def _unload(self, call: Call, name: str) -> Reply:
        dependents = (await _control_parameters(call)).get("unload_dependents", False)
        await self._core.control.unload(name, as_flag("unload_dependents", dependents))
        return Reply()

    async def _logging(self, call: Call) -> Reply:
        return _json(self._core.log_settings.update(await _orders(call) if call.body else {}))

    async def _trace_setting(self, call: Call, name: str) -> Reply:
        if name:
            self._core.catalog.find(name)
        return _json(self._core.tracing.update(name, await _orders(call) if call.body else {}))

    async def _regions(self, call: Call, name: str) -> Reply:
        return _json(self._core.regions.status(name))

    async def _register(self, call: Call, name: str) -> Reply:
        self._core.regions.check_allowed()
        given = await _orders(call)
        sizes = as_count("offset", given.get("offset", 0)), as_count("byte_size", given.get("byte_size"))
        self._core.regions.register(name, member(given, "key", str), *sizes)
        return Reply()

    async def _unregister(self, call: Call, name: str) -> Reply:
        await _orders(call)
        self._core.regions.unregister(name)
        return Reply()


async def _succeed(call: Call) -> Reply:
    return Reply()


async def _no_regions(call: Call) -> Reply:
    return _json([])


def _json(document: object) -> Reply:
    return Reply(orjson.dumps(document))


async def _optional_json(call: Call) -> dict[str, Any]:
    return await read_aside(len(call.body), read_json, call.body) if call.body.strip() else {}


async def _orders(call: Call) -> dict[str, Any]:
    """The body of a request that changes the server. Any web page can make a browser post to 127.0.0.1."""
    if b"origin" in call.headers:
        raise HttpError(403, "a request with an Origin header, as from a web page, may not change the server")
    return await _optional_json(call)


async def _control_parameters(call: Call) -> dict[str, Any]:
    return dict(member(await _orders(call), "parameters", dict, {}))
