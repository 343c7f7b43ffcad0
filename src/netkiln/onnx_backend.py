"""netkiln behind the `onnx.backend` interface. Keyword arguments go to `netkiln.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.backend import base

from netkiln.api.compiling import compile
from netkiln.base.dtypes import Array, as_dtype
from netkiln.base.errors import Error, InputError, UnsupportedError
from netkiln.frontends.deferred import Undecided
from netkiln.frontends.onnx import import_model
from netkiln.frontends.onnx.containers import container_inputs
from netkiln.frontends.onnx.library import NEWEST_OPSET, Library, opsets_of

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Inputs = Mapping[str, ArrayLike] | Sequence[ArrayLike] | Array

# ONNX's test runner passes each case's tolerances to `prepare`.
_TEST_OPTIONS = ("rtol", "atol")


class PreparedModel(base.BackendRep):
    def __init__(self, model: ModelProto, **options: Any) -> None:
        self.model = compile(model, **options)

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Array, ...]:
        """The outputs, which can be picked by position or by name.

        `inputs` is a dict, or a list in the model's order, with or without the inputs that have defaults.
        """
        names = [each.name for each in self.model.inputs]
        required = [each.name for each in self.model.inputs if not each.optional]
        outputs = self.model.run(_by_name(inputs, required, names))
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


def _by_name(inputs: Inputs, *name_lists: Sequence[str]) -> dict[str, Array]:
    """Pairs a list of inputs with whichever list of names is as long."""
    if isinstance(inputs, Mapping):
        return {name: _as_array(array) for name, array in inputs.items()}
    arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
    for names in name_lists:
        if len(names) == len(arrays):
            return dict(zip(names, map(_as_array, arrays), strict=True))
    raise InputError(f"the model takes {len(name_lists[0])} inputs ({', '.join(name_lists[0])}), not {len(arrays)}")


def _as_array(data: ArrayLike | TensorProto) -> Any:
    """The model converts the rest, since a list may be a sequence and None an empty optional."""
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else data


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            if container_inputs(model):  # only their operators can be judged before a run
                Library(model).check_support(model.graph.node, opsets_of(model.opset_import))
            else:
                import_model(model)
        except Error as error:
            if not isinstance(error, Undecided):
                return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"netkiln runs on the device 'CPU', not on '{device}'")
        return PreparedModel(model, **{name: value for name, value in kwargs.items() if name not in _TEST_OPTIONS})

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Inputs, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        """Runs one node, in the newest opset unless `opset_version` is given."""
        named = _by_name(inputs, [name for name in node.input if name])
        arrays = {name: np.asarray(each) for name, each in named.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(as_dtype(array.dtype)), array.shape)
            for name, array in arrays.items()
        ]
        graph = helper.make_graph([node], "node", declared, [ValueInfoProto(name=name) for name in node.output if name])
        version = kwargs.pop("opset_version", NEWEST_OPSET if node.domain in ("", "ai.onnx") else 1)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
