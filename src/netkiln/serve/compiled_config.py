"""Completes a compiled model's configuration as Triton's ONNX Runtime back end does, and checks it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from netkiln.api.model import Model
from netkiln.formats.kiln import TensorInfo
from netkiln.ir.types import format_shape
from netkiln.serve.backend import Setup
from netkiln.serve.completion import ConfigError, data_type_for
from netkiln.serve.ragged import flattened_inputs, made_inputs, scattered_outputs
from netkiln.serve.signature import Port, Signature

_DEFAULT_BATCH = 4  # Triton's
_DEFAULT_SLOTS = 32  # for sequences, which stall if they find no slot
_ANY_RANK = "..."


def configure(setup: Setup, model: Model) -> None:
    config = setup.config
    is_written = {"input": bool(config.input), "output": bool(config.output)}
    is_open = not all(is_written.values())  # Triton adds nothing if both are written
    is_guessed = is_open and not config.max_batch_size and _has_batch_axis(config, model)
    takes_own_shapes = is_open and not config.max_batch_size and not (is_guessed and any(is_written.values()))
    if is_guessed and config.HasField("sequence_batching"):
        config.max_batch_size, takes_own_shapes = _DEFAULT_SLOTS, False
    elif is_guessed:
        config.max_batch_size = max([_DEFAULT_BATCH, *config.dynamic_batching.preferred_batch_size])
    if is_open and config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()
        setup.may_join = not is_guessed  # a first axis of any size may be one that the model sums or sorts along

    inputs = [each for each in model.inputs if each.name not in _fed_by_scheduler(config)]
    states = {each.output_name for each in config.sequence_batching.state}
    outputs = [each for each in model.outputs if each.name not in states]
    listed = [each for each in inputs if not (each.optional and takes_own_shapes)]  # Triton lists no initializer
    for entries, tensors, unwritten in ((config.input, model.inputs, listed), (config.output, model.outputs, outputs)):
        _describe(entries, tensors, unwritten, is_batched=config.max_batch_size > 0)

    signature = setup.complete()
    is_batched = config.max_batch_size > 0
    reshaped = {*flattened_inputs(config, model.inputs), *scattered_outputs(config)}
    own = [
        each._replace(shape=(_ANY_RANK,)) if each.name in reshaped else each for each in (*model.inputs, *model.outputs)
    ]
    signature = replace(
        signature,
        inputs=_checked("input", signature.inputs, own[: len(model.inputs)], is_batched),
        outputs=_checked("output", signature.outputs, own[len(model.inputs) :], is_batched),
        is_batch_guessed=is_guessed,
    )
    if missing := [each.name for each in inputs if each.name not in signature.inputs and not each.optional]:
        raise ConfigError(f"the model's input '{missing[0]}' is not in its configuration", "input")
    if takes_own_shapes:
        native = Signature(
            config.name,
            max_batch_size=0,
            inputs=signature.inputs if is_written["input"] else _own_ports(inputs),
            outputs=signature.outputs if is_written["output"] else _own_ports(outputs),
        )
        signature = replace(signature, native=native)
    setup.signature = signature


def _fed_by_scheduler(config: Any) -> list[str]:
    sequences = config.sequence_batching
    states = [each.input_name for each in sequences.state]
    return [*(each.name for each in sequences.control_input), *states, *made_inputs(config)]


def _has_batch_axis(config: Any, model: Model) -> bool:
    """Whether every tensor's first size is free, the outputs' follow the inputs', and nothing written counts it."""
    inputs = [each for each in model.inputs if not each.optional]
    shapes = {each.name: each.shape for each in (*inputs, *model.outputs)}
    if not all(shape and isinstance(shape[0], str) and _ANY_RANK not in shape for shape in shapes.values()):
        return False
    firsts = {each.shape[0] for each in inputs}
    if config.HasField("sequence_batching") and (len(firsts) > 1 or min(map(len, shapes.values())) == 1):
        return False  # these would be states or controls that were written without a batch
    for entry in (*config.input, *config.output):
        dims = entry.reshape.shape if entry.HasField("reshape") else entry.dims
        if not entry.dims or len(dims) + 1 != len(shapes.get(entry.name, ())):
            return False
    return all(each.shape[0] in firsts for each in model.outputs)


def _sizes(tensor: TensorInfo) -> tuple[int, ...]:
    return tuple(-1 if isinstance(size, str) else size for size in tensor.shape)


def _own_ports(tensors: Sequence[TensorInfo]) -> dict[str, Port]:
    return {each.name: Port(each.dtype, _sizes(each), each.optional) for each in tensors}


def _describe(entries: Any, tensors: Sequence[TensorInfo], unwritten: Sequence[TensorInfo], is_batched: bool) -> None:
    """Adds what the entries leave out. If there are none, it makes one for each of `unwritten`."""
    is_written = bool(entries)
    for each in () if is_written else unwritten:
        entries.add(name=each.name, **({"optional": True} if each.optional else {}))
    by_name = {each.name: each for each in tensors}
    for entry in entries:
        if tensor := by_name.get(entry.name):
            entry.data_type = entry.data_type or data_type_for(tensor.dtype)
            if not entry.dims:
                entry.dims.extend(_sizes(tensor)[is_batched:])
            if not entry.dims and (is_batched or not is_written):
                entry.dims.append(1)  # Triton has no tensor without axes
                if is_batched:
                    entry.reshape.SetInParent()


def _checked(role: str, ports: dict[str, Port], tensors: Sequence[TensorInfo], is_batched: bool) -> dict[str, Port]:
    """A port of one element may stand for a scalar, and then reshapes to it."""
    by_name, checked = {each.name: each for each in tensors}, {}
    for name, port in ports.items():
        if name not in by_name:
            raise ConfigError(f"the model has no {role} '{name}'; it has {', '.join(by_name)}", f'"{name}"')
        _, dtype, shape, _ = by_name[name]
        stated = port.shape if port.reshape is None else port.reshape
        if not shape and stated and all(size == 1 for size in stated[is_batched:]):
            port, stated = replace(port, reshape=()), ()
        sizes = zip(stated, shape, strict=False)
        fits = len(stated) == len(shape) and all(isinstance(own, str) or size in (own, -1) for size, own in sizes)
        if dtype != port.dtype or not (fits or _ANY_RANK in shape):
            both = f"{dtype} {format_shape(shape)} in the model, but {port.dtype} {format_shape(stated)}"
            raise ConfigError(f"{role} '{name}' is {both} in its configuration", f'"{name}"')
        checked[name] = port
    return checked
