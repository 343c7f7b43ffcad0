"""Exports a wrapper of a checkpoint's module, and translates it with the checkpoint's own weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind

from netkiln import ops
from netkiln.base.errors import UnsupportedError
from netkiln.frontends.aten.dtypes import from_torch
from netkiln.frontends.aten.importer import functional, name_values, results_of
from netkiln.frontends.aten.symbols import Symbols
from netkiln.frontends.aten.translation import Translation, array_of, bind_inputs
from netkiln.frontends.checkpoint.loading import Checkpoint
from netkiln.ir import Requirement, Value

_PREFIX = "model."  # a wrapper keeps the module under this name


def translate(
    checkpoint: Checkpoint, wrapper: torch.nn.Module, inputs: Mapping[str, tuple[Tensor, Any, Value]]
) -> tuple[dict[str, Value], list[Requirement]]:
    """Each input has an example, its entry of `dynamic_shapes`, and the value that stands for it."""
    examples, sizes, values = zip(*inputs.values(), strict=True)
    try:
        with torch.no_grad():
            program = functional(torch.export.export(wrapper, examples, dynamic_shapes=sizes, strict=False))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UnsupportedError(f"{type(checkpoint.module).__name__} does not export: {reason}") from error
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    own, symbols = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT], Symbols()
    bound = bind_inputs([(value, node.meta["val"]) for value, node in zip(values, own, strict=True)], symbols)
    given, made = dict(zip(own, bound, strict=True)), {**program.state_dict, **program.constants}
    for node, spec in specs.items():
        if node not in given and node.users:
            name = str(spec.target).removeprefix(_PREFIX)
            stored = ops.constant(
                checkpoint.weights[name] if name in checkpoint.weights else array_of(made[spec.target])
            )
            stored.name = name
            given[node] = ops.cast(stored, from_torch(node.meta["val"].dtype))
    translation = Translation(program.graph_module, given, symbols)
    results = results_of(program, translation)
    name_values(translation, results)
    return results, translation.needs.undecided
