"""Describes a model's state to `c/session.c`."""

from dataclasses import replace

from netkiln.base.errors import UnsupportedError
from netkiln.base.state import SESSIONS, StateInfo
from netkiln.formats.kiln import IMPLIED, TOKENS, Manifest, TensorInfo
from netkiln.runtime.state import first_shape

_NONE = "NETKILN_NONE"
_STORED_TYPES = ("bool", "uint8", "int8", "int32", "int64", "float32")  # of the inputs that C can fill in


def for_c(manifest: Manifest) -> Manifest:
    """A C program cannot set the state, so a tensor that the model merely keeps is an ordinary input and output."""
    for each in map(manifest.by_name.__getitem__, manifest.implied):
        if each.dtype.name not in _STORED_TYPES:
            raise UnsupportedError(f"a session in C cannot make the input '{each.name}' of the type {each.dtype}")
    return replace(manifest, state=tuple(each for each in manifest.state if each.update != "keeps"))


def state_table(manifest: Manifest) -> str:
    return "".join(_state_entry(manifest, each) for each in manifest.state)


def state_fields(manifest: Manifest) -> list[str]:
    inputs, outputs = _positions(manifest.inputs), _positions(manifest.outputs)
    first_late, end_of_late = manifest.checks_after_writes or (0, 0)
    fields = {
        "shown_inputs": _array("size_t", [inputs[each.name] for each in manifest.user_inputs]),
        "shown_outputs": _array("size_t", [outputs[each.name] for each in manifest.user_outputs]),
        "tensor_count": len(manifest.state),
        "first_late_check": first_late,
        "end_of_late_checks": end_of_late,
        "page_bytes": manifest.page_bytes,
        "context": manifest.context,
        "is_ragged": int(manifest.is_ragged),
        "sequence": inputs.get(manifest.sequence_input, _NONE),
        "table": inputs.get(SESSIONS, _NONE),
        "tokens": inputs.get(TOKENS, _NONE),
        **{name: inputs[name] if name in manifest.implied else _NONE for name in IMPLIED},
    }
    return [f".{name} = {value}," for name, value in fields.items()]


def _state_entry(manifest: Manifest, state: StateInfo) -> str:
    inputs, outputs = _positions(manifest.inputs), _positions(manifest.outputs)
    needed = [each for each in manifest.user_inputs if not each.optional]
    axes = {each.name: [f"{{{inputs[each.name]}, {axis}}}" for axis in range(len(each.shape))] for each in needed}
    sizes = [f"{{{_NONE}, {size}}}" if isinstance(size, int) else size for size in first_shape(manifest, state, axes)]
    growing = _NONE if state.axis is None else state.order.index(state.axis)
    flags = f"{int(state.update == 'appends')}, {int(state.in_place)}"
    shape = _array("netkiln_first_size", sizes)
    return f"{{{inputs[state.input]}, {outputs[state.output]}, {growing}, {flags}, {shape}}},\n"


def _positions(tensors: tuple[TensorInfo, ...]) -> dict[str, int]:
    return {each.name: position for position, each in enumerate(tensors)}


def _array(c_type: str, items: list[int] | list[str]) -> str:
    return f"(const {c_type}[]){{{', '.join(map(str, items))}}}" if items else "NULL"
