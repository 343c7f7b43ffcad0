"""Every module of `tvm` and `nnvm` that is provided, and what it holds."""

from collections.abc import Mapping

from netkiln.base.errors import Error
from netkiln.compat.tvm import arrays, building, graph_runtime, layers, reflection, rpc, symbols, utilities

_ARRAYS = {"NDArray": arrays.NDArray, "array": arrays.array, "cpu": arrays.cpu, "empty": arrays.empty}
_RPC = {"LocalSession": rpc.LocalSession, "connect": rpc.connect}
_PARAMS = {"load_param_dict": arrays.load_param_dict, "save_param_dict": arrays.save_param_dict}
_SYMBOLS = {"Group": symbols.Group, "Symbol": symbols.Symbol, "Variable": symbols.Variable, **layers.OPERATORS}

MODULES: dict[str, Mapping[str, object]] = {
    "tvm": {"TVMError": Error, "cpu": arrays.cpu, "load_json": reflection.load_json, "save_json": reflection.save_json},
    "tvm._ffi": {},
    "tvm._ffi.base": {"TVMError": Error, "py_str": utilities.py_str},
    "tvm.contrib": {},
    "tvm.contrib.graph_runtime": {"GraphModule": graph_runtime.GraphModule, "create": graph_runtime.create},
    "tvm.contrib.rpc": _RPC,
    "tvm.contrib.util": {"tempdir": utilities.TempDirectory},
    "tvm.make": {"node": reflection.node},
    "tvm.module": {"load": building.load_module},
    "tvm.nd": _ARRAYS,
    "tvm.ndarray": _ARRAYS,
    "tvm.rpc": _RPC,
    "tvm.runtime": _PARAMS,
    "tvm.testing": {"assert_allclose": utilities.assert_allclose},
    "nnvm": {"NNVMError": Error},
    "nnvm.compiler": {"build": building.build, "build_config": building.build_config, **_PARAMS},
    "nnvm.sym": _SYMBOLS,
    "nnvm.symbol": _SYMBOLS,
}
