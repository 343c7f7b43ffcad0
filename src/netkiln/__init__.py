"""netkiln compiles trained neural networks to fast native code for CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from netkiln.base.errors import Error
from netkiln.base.system import check_system as _check_system

if TYPE_CHECKING:
    from netkiln import ops, params
    from netkiln.api.compiling import compile
    from netkiln.api.model import Model, load
    from netkiln.ir import Graph
    from netkiln.quant.quantizing import quantize
    from netkiln.remote.board import connect

__all__ = ["Error", "Graph", "Model", "compile", "connect", "load", "ops", "params", "quantize"]

_check_system()

# Each loads on first use, so that running a compiled model imports neither onnx nor the compiler.
_HOMES = {
    "Graph": "ir",
    "Model": "api.model",
    "compile": "api.compiling",
    "load": "api.model",
    "connect": "remote.board",
    "quantize": "quant.quantizing",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"netkiln.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"netkiln.{name}")
    raise AttributeError(f"module 'netkiln' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
