"""Exports a wrapper of a checkpoint's module, and translates it with the checkpoint's own weights."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind

from netkiln import ops
from netkiln.base.errors import FileError, UnsupportedError
from netkiln.frontends.aten.composites import can_translate
from netkiln.frontends.aten.dtypes import from_torch
from netkiln.frontends.aten.importer import functional, name_values, require_ranges, results_of
from netkiln.frontends.aten.symbols import Symbols
from netkiln.frontends.aten.translation import Translation, array_of, bind_inputs
from netkiln.frontends.checkpoint.loading import Checkpoint, first_line
from netkiln.ir import Needs, Requirement, Value

_PREFIX = "model."  # a wrapper keeps the module under this name


class Example(NamedTuple):
    tensor: Tensor
    sizes: Any  # its entry of `dynamic_shapes`
    value: Value  # what stands for it in the graph


class Exported:
    """The wrapper takes its inputs as one tuple."""

    def __init__(self, checkpoint: Checkpoint, wrapper: torch.nn.Module, inputs: Sequence[Example]) -> None:
        self._checkpoint, self._values = checkpoint, [each.value for each in inputs]
        examples, sizes, _ = zip(*inputs, strict=True)
        try:
            with torch.no_grad(), _without_dumps():
                program = torch.export.export(wrapper, (examples,), dynamic_shapes=(sizes,))
                self._program = program if all(map(can_translate, program.graph.nodes)) else functional(program)
        except Exception as error:
            raise refusal(checkpoint.module, error) from error

    def translate(self, values: Sequence[Value] = ()) -> tuple[dict[str, Value], list[Requirement]]:
        """The results for the examples' values, or for others."""
        try:
            return _translate(self._checkpoint, self._program, values or self._values)
        except UnsupportedError as error:
            raise refusal(self._checkpoint.module, error) from error


def refusal(module: torch.nn.Module, error: Exception) -> UnsupportedError:
    return UnsupportedError(f"{type(module).__name__} does not export: {first_line(error)}")


@contextmanager
def _without_dumps() -> Iterator[None]:
    """An export that fails prints its whole graph, and another way may yet work."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def _translate(
    checkpoint: Checkpoint, program: torch.export.ExportedProgram, inputs: Sequence[Value]
) -> tuple[dict[str, Value], list[Requirement]]:
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    own, symbols, needs = [node for node in specs if specs[node].kind == InputKind.USER_INPUT], Symbols(), Needs()
    bound = bind_inputs([(each, node.meta["val"]) for each, node in zip(inputs, own, strict=True)], symbols)
    require_ranges(program, own, symbols, needs)
    given, made = dict(zip(own, bound, strict=True)), {**program.state_dict, **program.constants}
    for node, spec in specs.items():
        if node not in given and node.users:
            name = str(spec.target).removeprefix(_PREFIX)
            if name in checkpoint.missing:
                raise FileError(f"the checkpoint '{checkpoint.folder}' lacks the weight '{name}'")
            stored = ops.constant(
                checkpoint.weights[name] if name in checkpoint.weights else array_of(made[spec.target])
            )
            stored.name = name
            given[node] = ops.cast(stored, from_torch(node.meta["val"].dtype))
    translation = Translation(program.graph_module, given, symbols)
    results = results_of(program, translation)
    name_values(translation, results)
    return results, [*needs.undecided, *translation.needs.undecided]
