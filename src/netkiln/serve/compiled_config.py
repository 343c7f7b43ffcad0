"""Completes a compiled model's configuration from the model, and checks the one against the other."""

from collections.abc import Sequence
from typing import Any

from netkiln.api.model import Model
from netkiln.formats.kiln import TensorInfo
from netkiln.ir.types import format_shape
from netkiln.serve.backend import Setup
from netkiln.serve.completion import ConfigError, data_type_for
from netkiln.serve.signature import Port

_DEFAULT_BATCH = 32  # with dynamic batching
_ANY_BATCH = 2**20  # without it, there is no reason to refuse a large request


def configure(setup: Setup, model: Model) -> None:
    config = setup.config
    _describe(config, model)
    signature = setup.complete()
    _check_ports("input", signature.inputs, model.inputs)
    _check_ports("output", signature.outputs, model.outputs)
    fed = {*signature.inputs, *_fed_by_scheduler(config)}
    if missing := [each.name for each in model.inputs if each.name not in fed and not each.optional]:
        raise ConfigError(f"the model's input '{missing[0]}' is not in its configuration", "input")


def _fed_by_scheduler(config: Any) -> list[str]:
    sequences = config.sequence_batching
    return [*(each.name for each in sequences.control_input), *(each.input_name for each in sequences.state)]


def _describe(config: Any, model: Model) -> None:
    """Adds what the configuration leaves out."""
    if not config.input and not config.output and not config.max_batch_size:
        firsts = {each.shape[0] if len(each.shape) > 1 else 0 for each in (*model.inputs, *model.outputs)}
        if len(firsts) == 1 and isinstance(firsts.pop(), str):
            config.max_batch_size = _DEFAULT_BATCH if config.WhichOneof("scheduling_choice") else _ANY_BATCH
    hidden = {*_fed_by_scheduler(config), *(each.output_name for each in config.sequence_batching.state)}
    for declared, tensors in ((config.input, model.inputs), (config.output, model.outputs)):
        if not declared:
            for each in tensors:
                if each.name not in hidden:
                    declared.add(name=each.name, **({"optional": True} if each.optional else {}))
        by_name = {each.name: each for each in tensors}
        for entry in declared:
            if entry.name in by_name:
                _, dtype, shape, _ = by_name[entry.name]
                entry.data_type = entry.data_type or data_type_for(dtype)
                if not entry.dims:
                    entry.dims.extend(-1 if isinstance(n, str) else n for n in shape[bool(config.max_batch_size) :])
                if not entry.dims and config.max_batch_size:
                    entry.dims.append(1)
                    entry.reshape.SetInParent()


def _check_ports(role: str, ports: dict[str, Port], tensors: Sequence[TensorInfo]) -> None:
    by_name = {each.name: each for each in tensors}
    for name, port in ports.items():
        if name not in by_name:
            raise ConfigError(f"the model has no {role} '{name}'; it has {', '.join(by_name)}", f'"{name}"')
        _, dtype, shape, _ = by_name[name]
        stated = port.shape if port.reshape is None else port.reshape
        sizes = zip(stated, shape, strict=False)
        fits = len(stated) == len(shape) and all(isinstance(own, str) or size in (own, -1) for size, own in sizes)
        if dtype != port.dtype or not (fits or "..." in shape):
            both = f"{dtype} {format_shape(shape)} in the model, but {port.dtype} {format_shape(stated)}"
            raise ConfigError(f"{role} '{name}' is {both} in its configuration", f'"{name}"')
