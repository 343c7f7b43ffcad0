"""The one suite that every microkernel runs, on each kind of CPU that it names."""

import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.features import host_features
from netkiln.compiler import Build
from netkiln.compiler.lower import conv, packing
from netkiln.kernels.gemm import micro
from netkiln.kernels.gemm.blocks import BlockFormat
from netkiln.kernels.gemm.micro.x86_vnni import Vnni, VnniBlocks
from netkiln.kernels.gemm.microkernel import Cpu, Microkernel
from netkiln.lang.target import NAMED
from netkiln.lang.targets import host, resolve
from netkiln.ops.quantization import centred
from netkiln.ops.reference import evaluate
from netkiln.ops.weights import block_weights, round_blocks
from tests.support import assert_close, emulated, graph_of, kinds_in, target_of

BASES = {
    ("x86_64", 128): "x86-64-v2",
    ("x86_64", 256): "x86-64-v3",
    ("x86_64", 512): "x86-64-v4",
    ("aarch64", 128): "aarch64",
    ("arm", 128): "armv7",
}
SPECIFIC = [(each, cpu) for each in micro.MICROKERNELS for cpu in each.cpus]


def name_of(thing):
    if isinstance(thing, Cpu):
        return "-".join(map(str, [*thing[:2], *thing.features]))
    return f"{type(thing).__name__}-{thing}"


def target_for(cpu):
    base = NAMED[BASES[cpu.architecture, cpu.vector_bits]]
    if cpu.architecture == "arm" and cpu.features:
        return resolve("armv7 -mcpu=cortex-a55")  # the instructions need ARMv8
    return replace(base, features=tuple(dict.fromkeys([*base.features, *cpu.features])))


@pytest.fixture
def force(monkeypatch):
    def choose(microkernel):
        for module in (packing, conv):
            monkeypatch.setattr(module, "choose_microkernel", lambda *_: microkernel)

    return choose


def hardest(shape, dtype, bound=None):
    """Integers are mostly the ends of their range. Floats are whole, so that no type rounds them."""
    low, high = (-100, 100) if dtypes.is_float(dtype) else dtypes.finite_range(dtype)
    low, high = (int(low), int(high)) if bound is None else (max(int(low), -bound), min(int(high), bound))
    rng, kind = np.random.default_rng(shape), np.int64 if dtypes.is_float(dtype) else dtype
    ends = np.array([low, high], kind)[rng.integers(0, 2, shape)]
    return np.where(rng.random(shape) < 0.7, ends, rng.integers(low, high, shape, kind))


def operands_for(microkernel):
    """Functions that make a left and a right operand from a name or a shape, and the type of the left's arrays."""
    is_quantized = microkernel.step_depth > 1 and not dtypes.is_float(microkernel.left)
    stored = dtypes.UINT8 if is_quantized else microkernel.accumulator

    def left(name, shape):
        x = ops.placeholder(name, shape, stored)
        return centred(x, ops.constant(3, stored)) if is_quantized else x

    def right(shape):
        arrays = (hardest(shape, microkernel.right, bound).astype(microkernel.accumulator) for bound in (None, 64, 32))
        return ops.constant(next(filter(microkernel.is_exact_for, arrays)))

    return left, right, stored


def products(microkernel):
    """Any number of rows, a deep sum, a ragged panel, an inlined tile, and taps in the padding."""
    left, right, stored = operands_for(microkernel)
    odd = 0 if microkernel.steps_at_once > 1 else 3
    graph = graph_of(
        left("deep", ["n", 520 + odd]) @ right((520 + odd, 21)),
        left("tall", [131, 56]) @ right((56, 70)),
        ops.conv(left("picture", [1, 16, 5, 6]), ops.transpose(right((3, 2, 16, 9)), [3, 2, 0, 1]), pads=[(1, 1)] * 2),
    )
    shapes = [{"deep": (n, 520 + odd), "tall": (131, 56), "picture": (1, 16, 5, 6)} for n in (0, 1, 2, 5, 23)]
    return graph, [{name: hardest(shape, stored).astype(stored) for name, shape in each.items()} for each in shapes]


def assert_right(model, graph, feeds, tolerance=1e-7):
    for feed in feeds:
        assert_close(model.run(feed), evaluate(graph, feed), tolerance)


@pytest.mark.parametrize("microkernel", micro.MICROKERNELS, ids=name_of)
def test_the_layout_gives_exact_sums_in_portable_arithmetic(microkernel, force):
    force(emulated(microkernel))
    graph, feeds = products(microkernel)
    assert_right(nk.compile(graph), graph, feeds)


@pytest.mark.parametrize(("microkernel", "cpu"), SPECIFIC, ids=name_of)
def test_the_instructions_are_emitted_and_give_exact_sums_where_they_can_run(microkernel, cpu, force):
    target = target_for(cpu)
    assert microkernel.runs_on(target)
    force(microkernel)
    assert_right_on(target, cpu, microkernel, *products(microkernel))


def assert_right_on(target, cpu, microkernel, graph, feeds, tolerance=1e-7):
    assert len(re.findall(microkernel.instruction, str(Build(graph, target).emitted))) >= 32
    if cpu.architecture != host().architecture and cpu.architecture != "x86_64":
        with nk.connect(f"qemu://{BASES[cpu.architecture, cpu.vector_bits]}") as board:
            assert_right(board.load(nk.compile(graph, target=target)), graph, feeds, tolerance)
    elif cpu.architecture == host().architecture and set(target.features) <= host_features():
        assert_right(nk.compile(graph, target=target), graph, feeds, tolerance)


@pytest.mark.parametrize(("microkernel", "cpu"), SPECIFIC, ids=name_of)
def test_a_microkernel_is_chosen_where_it_is_the_cheapest(microkernel, cpu):
    def has_its_types(other):
        return (other.left, other.right) == (microkernel.left, microkernel.right) and other.cost >= microkernel.cost

    assert micro.cheapest(target_for(cpu), has_its_types) == microkernel
    assert not microkernel.runs_on(NAMED["riscv64"])


def block_products(microkernel):
    """Each width that it takes, in blocks of three sizes, with each kind of zero point. One matrix is also a table."""
    x, ids, results = ops.placeholder("x", ["n", 200]), ops.placeholder("ids", ["n"], "int64"), []
    kinds = [(32, dtypes.FLOAT16, None), (16, dtypes.FLOAT32, dtypes.UINT8), (128, dtypes.FLOAT16, dtypes.FLOAT32)]
    for number, (size, scale, zero_point) in enumerate(kinds):
        bits = microkernel.bits[(number + 1) % len(microkernel.bits)]
        format, shape, rng = BlockFormat(bits, size), (37, -(-200 // size)), np.random.default_rng(number)
        levels = ops.constant(hardest((*shape, format.level_bytes), dtypes.UINT8))
        zero_points = ops.constant((rng.random(shape) * 2**bits).astype(zero_point)) if zero_point else None
        scales = ops.constant((rng.standard_normal(shape) / 2**bits).astype(scale))
        matrix = block_weights(levels, scales, zero_points, bits=bits, depth=200)
        left = round_blocks(x, block=format.run) if microkernel.left == dtypes.INT8 else x
        results += [left @ ops.transpose(matrix, [1, 0]), *([] if number else [ops.take(matrix, ids, 0)])]
    feeds = [
        {"x": hardest((n, 200), dtypes.FLOAT32).astype(np.float32) * 1.27, "ids": np.arange(n) * 3}
        for n in (0, 1, 2, 11)
    ]
    for feed in feeds:
        feed["x"] = feed["x"].round()  # so that no level lies halfway
        feed["x"][:, ::16] = 127
    return graph_of(*results), feeds


@pytest.fixture
def force_blocks(monkeypatch):
    return lambda microkernel: monkeypatch.setattr(micro, "BLOCK_MICROKERNELS", [microkernel])


@pytest.mark.parametrize("target", ["host", "powerpc"])
@pytest.mark.parametrize("microkernel", [each for each in micro.BLOCK_MICROKERNELS if not each.cpus], ids=name_of)
def test_portable_blocks_are_right_in_either_byte_order(microkernel, target, force_blocks):
    force_blocks(microkernel)
    graph, feeds = block_products(microkernel)
    model = nk.compile(graph, target=target)
    assert kinds_in(model).count("MatMul") == 3
    assert model.artifact.weights.nbytes < 3 * 37 * 200 * 2.5
    with nullcontext() if target == "host" else nk.connect("qemu://powerpc") as board:
        assert_right(board.load(model) if board else model, graph, feeds, 1e-5)


@pytest.mark.parametrize(
    ("microkernel", "cpu"), [(each, cpu) for each in micro.BLOCK_MICROKERNELS for cpu in each.cpus], ids=name_of
)
def test_the_instructions_for_blocks_are_emitted_and_right_where_they_can_run(microkernel, cpu, force_blocks):
    target = target_for(cpu)
    assert micro.for_blocks(target, BlockFormat(microkernel.bits[-1]), dtypes.INT8).cost <= microkernel.cost
    force_blocks(microkernel)
    assert_right_on(target, cpu, microkernel, *block_products(microkernel), 1e-5)


@pytest.mark.parametrize("width", ["256", "512"])
def test_vnni_blocks_are_right_with_the_instruction_spelled_out(width, force_blocks, monkeypatch):
    def vpdpbusd(self, sums, unsigned, signed):
        return Microkernel.multiply_add(self, sums, unsigned.bits_as(dtypes.UINT8), signed.bits_as(dtypes.INT8))

    monkeypatch.setattr(Vnni, "multiply_add", vpdpbusd)
    monkeypatch.setattr(VnniBlocks, "cpus", ())
    force_blocks(microkernel := VnniBlocks(dtypes.INT8, dtypes.UINT8))
    graph, feeds = block_products(microkernel)
    assert_right(nk.compile(graph, target=target_of(width)), graph, feeds, 1e-5)
