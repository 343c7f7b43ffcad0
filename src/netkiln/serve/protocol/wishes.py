"""What a client says beside its request: where tensors lie in shared memory, and in what form it wants the outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from netkiln.base.dtypes import DType
from netkiln.serve.messages import ServeError
from netkiln.serve.protocol.parameters import as_count
from netkiln.serve.protocol.tensors import brief
from netkiln.serve.shared_memory import Place


class SharedInput(NamedTuple):
    place: Place
    dtype: DType
    shape: list[Any]


@dataclass(slots=True)
class Wishes:
    binary: bool = False
    binary_by_output: dict[str, bool] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)
    shared_inputs: dict[str, SharedInput] = field(default_factory=dict)
    shared_outputs: dict[str, Place] = field(default_factory=dict)

    def note_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        if count := as_count("classification", parameters.get("classification", 0)):
            self.classes[name] = count
        if place := place_in(parameters):
            if count:
                raise ServeError(f"output {brief(name)} cannot have both shared memory and classification")
            self.shared_outputs[name] = place


NO_WISHES = Wishes()  # most requests share it, so it is never changed


def place_in(parameters: Mapping[str, Any]) -> Place | None:
    region, nbytes = parameters.get("shared_memory_region"), parameters.get("shared_memory_byte_size")
    if region is None and nbytes is None:
        return None
    if type(region) is not str or nbytes is None:
        raise ServeError("shared memory needs both a string shared_memory_region and a shared_memory_byte_size")
    offset = as_count("shared_memory_offset", parameters.get("shared_memory_offset", 0))
    return Place(region, offset, as_count("shared_memory_byte_size", nbytes))
