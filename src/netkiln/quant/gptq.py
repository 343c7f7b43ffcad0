"""Rounds weights one depth at a time, and moves each error onto those still to come: GPTQ (Frantar et al., 2023).

The depths with the largest inputs go first. The scales are searched beforehand, so the blocks stay in their order.
"""

from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import FLOAT32, Array
from netkiln.base.pages import forget_mapped
from netkiln.ops.weights import BLOCK
from netkiln.passes.block_quantize import best_scales, nearest_levels, pack_levels
from netkiln.passes.stored import Stored

_DAMPING = 0.02  # of the mean squared input, added to each. It keeps the method from trusting the samples too far
_DAMPING_OF_FEW = 0.2  # more, where there are only as many rows as depths
_STRIP = 64  # depths whose errors move on in one product
_COLUMNS_AT_ONCE = 4096


class Hessian:
    """The sum of a product's input rows, each multiplied out with itself."""

    def __init__(self, depth: int) -> None:
        self.sums, self.rows = np.zeros((depth, depth), FLOAT32), 0

    def add(self, rows: Array) -> None:
        rows = rows.astype(FLOAT32, copy=False)
        self.sums += rows.T @ rows
        self.rows += len(rows)


class Compensated(NamedTuple):
    stored: Stored
    error: float  # in the product's result on the samples, relative to that result
    plain_error: float  # the same, had each weight been rounded to its nearest level


def compensate(matrix: Stored, bits: int, hessian: Hessian) -> Compensated:
    depth, energies = matrix.depth, hessian.sums.diagonal()
    damping = (_DAMPING + _DAMPING_OF_FEW * depth / hessian.rows) * (float(energies.mean()) or 1.0)
    order, padding = np.argsort(-energies, kind="stable"), -depth % BLOCK
    damped = hessian.sums[np.ix_(order, order)].astype(np.float64) + damping * np.eye(depth)
    # Reversed, the Cholesky factor says how each earlier error bears on a depth, with no inverse to compute.
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    feedback = (factor / factor.diagonal()).astype(FLOAT32)
    importance = np.pad(energies + damping, (0, padding)).reshape(-1, BLOCK).T
    all_levels, all_scales, squares = [], [], np.zeros(3)
    for start in range(0, matrix.columns, _COLUMNS_AT_ONCE):
        weights = np.ascontiguousarray(matrix.values[start : start + _COLUMNS_AT_ONCE].astype(FLOAT32).T)
        blocks = np.pad(weights, [(0, padding), (0, 0)]).reshape(-1, BLOCK, weights.shape[1])
        scales = np.stack([best_scales(each, bits, importance[:, [at]]) for at, each in enumerate(blocks)])
        steps, levels = scales.repeat(BLOCK, 0)[:depth].astype(FLOAT32), np.empty_like(weights)
        levels[order] = _round_in_turn(weights[order], steps[order], feedback, bits)
        parts = weights, weights - levels * steps, weights - nearest_levels(weights, steps, bits) * steps
        squares += [np.vdot(each, hessian.sums @ each) for each in parts]
        all_levels.append(pack_levels(np.pad(levels.T, [(0, 0), (0, padding)]).reshape(-1, len(blocks), BLOCK), bits))
        all_scales.append(scales.T)
    forget_mapped(matrix.values)
    stored = Stored(np.concatenate(all_levels), depth, np.ascontiguousarray(np.concatenate(all_scales)), None, bits)
    return Compensated(stored, *np.sqrt(np.maximum(squares[1:], 0) / (squares[0] or 1)).tolist())


def _round_in_turn(weights: Array, steps: Array, feedback: Array, bits: int) -> Array:
    """The levels of (depth, columns). `feedback[i, j]` is the share of depth i's error that depth j makes up for."""
    levels, errors, half = np.empty_like(weights), np.empty_like(weights), 2 ** (bits - 1)
    inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    for start in range(0, len(weights), _STRIP):
        wanted = weights[start : start + _STRIP] + feedback[:start, start : start + _STRIP].T @ errors[:start]
        for at, target in enumerate(wanted, start):
            target += feedback[start:at, at] @ errors[start:at]
            np.clip(np.rint(target * inverses[at]), -half, half - 1, out=levels[at])
            errors[at] = weights[at] - levels[at] * steps[at]
    return levels
