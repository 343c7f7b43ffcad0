"""Finds the weights that a graph multiplies by. They stay outside its code, so that graphs share their panels."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import fx

from netkiln.torch.panels import LEAST_PACKED, PACKED_TYPES

aten = torch.ops.aten
_RIGHT_OPERAND = {aten.mm.default: 1, aten.addmm.default: 2}


class Matrix(NamedTuple):
    """A product's right operand, as it follows from an argument."""

    position: int
    is_transposed: bool
    dtype: torch.dtype


def packed_operands(module: fx.GraphModule, weights: Collection[int]) -> dict[fx.Node, Matrix]:
    arguments = module.graph.find_nodes(op="placeholder")
    positions = {arguments[position]: position for position in weights}
    found = {}
    for operand in {node.args[_RIGHT_OPERAND[node.target]] for node in module.graph.nodes if _is_product(node)}:
        nodes = [operand]
        while _transposes(nodes[-1]) or _only_casts(nodes[-1]):
            nodes.append(nodes[-1].args[0])
        example, types = operand.meta["val"], [each.meta["val"].dtype for each in nodes]
        rounds_once = set(types) <= {types[0], types[-1]} <= set(PACKED_TYPES) and types == sorted(
            types, key=types.index
        )
        is_only_multiplied = all(_is_product(user) and user.args.count(operand) == 1 for user in operand.users)
        if nodes[-1] in positions and example.numel() >= LEAST_PACKED and rounds_once and is_only_multiplied:
            is_transposed = sum(map(_transposes, nodes)) % 2 == 1
            found[operand] = Matrix(positions[nodes[-1]], is_transposed, example.dtype)
    return {node: found[node] for node in module.graph.nodes if node in found}


def _is_product(node: fx.Node) -> bool:
    return node.target in _RIGHT_OPERAND


def _transposes(node: fx.Node) -> bool:
    if node.target is aten.transpose.int:
        return bool((node.args[1] - node.args[2]) % 2)  # type: ignore[operator]
    return node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0])


def _only_casts(node: fx.Node) -> bool:
    return (
        node.target is aten._to_copy.default and node.meta["val"].device == node.all_input_nodes[0].meta["val"].device
    )
