"""Models whose inputs are sequences or optionals."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from netkiln.api.model import Model
from netkiln.api.on_demand import MOST_VARIANTS
from netkiln.api.sources import OnnxSource
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.base.files import PathLike
from netkiln.base.lazy import remember
from netkiln.base.limits import MAX_SEQUENCE
from netkiln.formats.edges import element_name
from netkiln.formats.kiln import TensorInfo
from netkiln.frontends.onnx.containers import Contents, container_inputs, element_code, held_type, with_tensor_inputs
from netkiln.frontends.onnx.signature import declarations
from netkiln.runtime.inputs import check_names

_REASON = "this model takes a sequence or an optional, and compiles for each length that comes"


class ContainerModel(Model):
    """A sequence is a list of arrays. An empty optional is None, or is left out."""

    def __init__(self, source: OnnxSource, outputs: Sequence[str] | None, build: Callable[[OnnxSource], Model]) -> None:
        self._source, self._build, self._types = source, build, container_inputs(source.proto)
        for name, type in self._types.items():
            element_code(name, type)
        self._inputs, self._outputs = (tuple(map(TensorInfo._make, each)) for each in declarations(source.proto))
        self._outputs = tuple(each for each in self._outputs if outputs is None or each.name in outputs)
        self._variants: dict[Hashable, Model] = {}

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """As the model declares them."""
        return self._outputs

    def _run(self, inputs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        check_names(self._inputs, inputs)
        tensors = {name: given for name, given in inputs.items() if name not in self._types}
        contents = {name: self._unpack(name, inputs.get(name), tensors) for name in self._types}
        if (variant := self._variants.get(key := tuple(contents.values()))) is None:
            variant = self._build(replace(self._source, proto=with_tensor_inputs(self._source.proto, contents)))
            remember(self._variants, key, variant, MOST_VARIANTS)
        return variant._run(tensors, **options)

    def _unpack(self, name: str, given: Any, tensors: dict[str, Any]) -> Contents:
        """Adds its tensors to `tensors`."""
        type = self._types[name]
        if given is None and type.HasField("optional_type"):
            return None
        if not held_type(type).HasField("sequence_type"):
            tensors[name] = given
            return _rank(name, given)
        if not isinstance(given, list | tuple) or len(given) > MAX_SEQUENCE:
            raise InputError(f"input '{name}' is a sequence, so it must be a list of at most {MAX_SEQUENCE:,} arrays")
        tensors.update((element_name(name, n), each) for n, each in enumerate(given))
        return tuple(_rank(name, each) for each in given)

    def save(self, path: PathLike) -> None:
        raise UnsupportedError(f"{_REASON}, so it cannot be saved")

    def _callee(self) -> NoReturn:
        raise UnsupportedError(f"{_REASON}, so it has no sessions")

    def _compiled_for(self, inputs: Mapping[str, Any]) -> NoReturn:
        raise UnsupportedError(f"{_REASON}, so it has no one compiled form")


def _rank(name: str, given: Any) -> int:
    try:
        return np.ndim(given)
    except ValueError as error:
        raise InputError(f"input '{name}' holds something that is not an array: {error}") from None
