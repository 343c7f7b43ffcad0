"""Products of 8-bit integers are exact on every target, over their full range."""

import re
from dataclasses import replace

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.base import dtypes
from netkiln.compiler import Build
from netkiln.lang.targets import host, resolve
from netkiln.ops.quantization import centred, dequantize
from netkiln.ops.reference import evaluate
from tests.support import assert_close, check, each_width, emulate, graph_of


def extremes(shape, dtype, seed=0):
    """Mostly the ends of the range, where sums would saturate."""
    low, high = dtypes.finite_range(np.dtype(dtype))
    rng = np.random.default_rng([seed, *shape])
    return np.where(rng.random(shape) < 0.7, rng.choice([low, high], shape), rng.integers(low, high, shape)).astype(
        dtype
    )


def weights(shape, kind):
    if bound := {"small pairs": 64, "small fours": 32}.get(kind):
        return centred(ops.constant(np.clip(extremes(shape, "int8"), -bound, bound)), None)
    return centred(ops.constant(extremes(shape, kind)), ops.constant(3, kind) if kind == "uint8" else None)


def products(dtype):
    x, picture = ops.placeholder("x", ["n", 67], dtype), ops.placeholder("picture", [1, 16, 5, 6], dtype)
    zero, row_zeros = ops.placeholder("zero", [], dtype), ops.placeholder("row_zeros", ["n", 1], dtype)
    results = [centred(x, row_zeros) @ centred(ops.transpose(x, [1, 0]), zero)]
    for kind in ("int8", "uint8", "small pairs"):
        results.append(centred(x, row_zeros) @ weights([67, 21], kind))
        results.append(ops.conv(centred(picture, zero), weights([18, 16, 3, 3], kind), pads=[(1, 1), (2, 0)]))
    results.append(ops.conv(centred(picture, zero), weights([18, 16, 3, 5], "small fours")))
    results.append(ops.conv(centred(picture[:, :3], zero), weights([8, 3, 3, 3], "small pairs"), pads=[(1, 1)] * 2))
    results.append(ops.conv(centred(picture, zero), weights([16, 1, 3, 3], "int8"), pads=[(1, 1)] * 2, groups=16))
    results.append(ops.conv(centred(picture, None), weights([6, 8, 1, 2], "int8"), groups=2))
    shapes = {"x": (13, 67), "picture": (1, 16, 5, 6), "zero": (), "row_zeros": (13, 1)}
    return graph_of(*results), {name: extremes(shape, dtype) for name, shape in shapes.items()}


@each_width
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_sums_are_exact_at_each_width(width, dtype):
    check(*products(dtype), width=width)


def test_sums_are_exact_without_dot_instructions():
    graph, feed = products("uint8")
    plain = replace(host(), features=resolve(host().name).features)
    assert_close(nk.compile(graph, target=plain).run(feed), evaluate(graph, feed))


@pytest.mark.parametrize("instruction", ["vpdpbusd", "sdot"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_operands_are_converted_for_each_dot_product(instruction, dtype, monkeypatch):
    emulate(monkeypatch, instruction)
    check(*products(dtype))


@pytest.mark.parametrize("target", ["aarch64", "aarch64 -mattr=+dotprod", "armv7 -mcpu=cortex-a55", "powerpc"])
def test_sums_are_exact_on_foreign_cpus(target):
    graph, feed = products("uint8")
    with nk.connect(f"qemu://{target.split()[0]}") as board:
        assert_close(board.load(nk.compile(graph, target=target), threads=2).run(feed), evaluate(graph, feed))


@pytest.mark.parametrize(
    ("target", "kind", "instruction"),
    [
        ("x86-64-v3", "small pairs", r"vpmaddubsw.*ymm"),
        ("x86-64-v3", "int8", r"vpmaddwd.*ymm"),
        ("x86-64-v4", "small pairs", r"vpmaddubsw.*zmm"),
        ("x86-64-v4", "int8", r"vpmaddwd.*zmm"),
        ("x86-64-v3 -mattr=+avxvnni", "int8", r"vpdpbusd.*ymm"),
        ("x86-64-v4 -mattr=+avx512vnni", "int8", r"vpdpbusd.*zmm"),
        ("x86-64 -mcpu=cascadelake", "int8", r"vpdpbusd.*zmm"),
        ("x86-64 -mcpu=alderlake", "int8", r"vpdpbusd.*ymm"),
        ("aarch64 -mattr=+dotprod", "int8", r"sdot\sv"),
        ("aarch64 -mcpu=cortex-a76", "int8", r"sdot\sv"),
        ("armv7 -mcpu=cortex-a55", "int8", r"vsdot\.s8"),
    ],
)
def test_each_target_uses_its_best_exact_instruction(target, kind, instruction):
    x = centred(ops.placeholder("x", [120, 256], "uint8"), None)
    assembly = str(Build(graph_of(x @ weights([256, 256], kind)), resolve(target)).emitted)
    assert len(re.findall(instruction, assembly)) >= 32
    assert ("vpmaddubsw" in assembly) == (kind == "small pairs")


@pytest.mark.parametrize(("largest", "merged"), [(32, 2), (33, 1)])
def test_two_steps_share_a_16_bit_sum_only_if_it_cannot_overflow(largest, merged):
    x, matrix = ops.placeholder("x", [9, 104], "uint8"), np.full([104, 32], 32, "int8") * np.int8([1, -1] * 16)
    matrix[69, 4] = largest
    graph = graph_of(centred(x, None) @ centred(ops.constant(matrix), None))
    (tile,) = [node.attrs["tile"] for node in Build(graph, resolve("x86-64-v3")).lowered.nodes if "tile" in node.attrs]
    assert tile.microkernel.steps_at_once == merged
    check(graph, {"x": np.full([9, 104], 255, "uint8")}, features=resolve(host().name).features)


def test_dequantized_operands_are_multiplied_as_integers():
    def dequantized(stored, scale, zero_point):
        return dequantize(stored, ops.constant(scale, "float32"), ops.constant(zero_point, stored.dtype))

    x = dequantized(ops.placeholder("x", [1, 32, 6, 6], "uint8"), 0.02, 7)
    kernel = dequantized(ops.constant(extremes([8, 32, 3, 3], "int8")), np.arange(1, 9).reshape(8, 1, 1, 1) / 99, 0)
    dense = dequantized(ops.constant(extremes([5, 1152], "uint8")), np.arange(1, 6).reshape(5, 1) / 99, 100)
    along_depth = dequantized(ops.constant(extremes([1152, 5], "int8")), np.arange(1152).reshape(-1, 1) / 999, 0)
    flat = ops.reshape(x, [1, -1])
    graph = graph_of(ops.conv(x, kernel, pads=[(1, 1)] * 2), flat @ ops.transpose(dense, [1, 0]), flat @ along_depth)
    tiles = [node.attrs["tile"] for node in Build(graph, host()).lowered.nodes if "tile" in node.attrs]
    assert [tile.dtype.name for tile in tiles] == ["int32", "int32", "float32"]
    check(graph, {"x": extremes([1, 32, 6, 6], "uint8")})
