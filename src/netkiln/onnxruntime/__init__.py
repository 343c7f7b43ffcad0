"""ONNX Runtime's Python interface for inference, on netkiln. `docs/onnx-runtime.md` says what differs."""

import sys
from importlib.abc import MetaPathFinder
from typing import Any

from netkiln.base.errors import Error
from netkiln.onnxruntime import errors
from netkiln.onnxruntime.descriptions import ModelMetadata, NodeArg
from netkiln.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from netkiln.onnxruntime.session import PROVIDER, InferenceSession, set_seed
from netkiln.onnxruntime.values import IOBinding, OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "set_seed",
]
__version__ = "1.32.0"  # whose interface this follows

# The real package's inner modules, from which callers take the exceptions. This one stands for each.
_INNER = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
_WITHOUT_EFFECT = (
    *("disable_telemetry_events", "enable_telemetry_events", "preload_dlls", "set_global_thread_pool_sizes"),
    *("set_default_logger_severity", "set_default_logger_verbosity"),
)


def get_available_providers() -> list[str]:
    return [PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def install() -> None:
    """Makes `import onnxruntime` give this module, in this process."""
    this = sys.modules[__name__]
    if (earlier := sys.modules.get("onnxruntime")) is this:
        return
    if earlier is not None:
        raise Error("the real onnxruntime is imported already; call install() before anything imports it")
    names = "onnxruntime", "onnxruntime.capi", *(f"onnxruntime.capi.{each}" for each in _INNER)
    sys.modules.update(dict.fromkeys(names, this))
    sys.meta_path.insert(0, _Refusing())


class _Refusing(MetaPathFinder):
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("onnxruntime."):
            raise ModuleNotFoundError(f"netkiln stands in for onnxruntime's inference, and has no {name}", name=name)


def __getattr__(name: str) -> Any:
    if name in ("capi", *_INNER):
        return sys.modules[__name__]
    if name in _WITHOUT_EFFECT:
        return lambda *arguments, **keywords: None
    if isinstance(found := getattr(errors, name, None), type) and found.__module__ == errors.__name__:
        return found
    raise AttributeError(f"netkiln stands in for onnxruntime's inference, and has no {name}")
