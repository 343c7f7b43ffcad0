"""`precision="bfloat16"` gives the float32 sums of rounded operands."""

import re

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.compiler import Build
from netkiln.lang.casts import BFLOAT16
from netkiln.lang.targets import host, resolve, with_bfloat16
from netkiln.ops.reference import evaluate
from tests.support import assert_close, each_width, emulate, graph_of, random_inputs, target_of, weights


def exact(x):
    return x


def rounded(x):
    return ops.cast(ops.cast(x, BFLOAT16), "float32")


def products(left=exact, right=exact):
    x, picture = ops.placeholder("x", ["n", 67]), ops.placeholder("picture", [1, 18, 9, 7])
    doubled = ops.conv(picture, ops.constant(np.full([18, 1, 1, 1], 2, "float32")), groups=18)
    return graph_of(
        left(x) @ right(weights([67, 21])),
        left(ops.placeholder("row", [1, 900])) @ right(weights([900, 40])),
        x @ ops.transpose(x, [1, 0]),
        ops.conv(left(picture), right(weights([20, 18, 3, 3])), pads=[(1, 1), (2, 0)], strides=[2, 1]),
        ops.conv(left(picture[:, :3]), right(weights([8, 3, 3, 3])), pads=[(1, 1)] * 2, strides=[2, 2]),
        ops.conv(picture, right(weights([6, 9, 1, 2])), groups=2),
        ops.conv(left(doubled), right(weights([18, 18, 1, 1]))) + left(doubled),
    )


def compare(target, expected):
    model = nk.compile(products(), target=target, precision="bfloat16", cache=False)
    feed = random_inputs(expected, {"n": 13})
    assert_close(model.run(feed), evaluate(expected, feed))


@each_width
def test_only_weights_are_rounded_without_the_instruction(width):
    compare(target_of(width, bfloat16_features=()), products(right=rounded))


@pytest.mark.parametrize("width", ["256", "512"])
def test_the_layout_for_the_instruction_rounds_both(width, monkeypatch):
    """With the instruction's arithmetic spelled out, so that any CPU can run it."""
    emulate(monkeypatch, "vdpbf16ps")
    compare(target_of(width), products(rounded, rounded))


def test_this_cpu_rounds_what_its_instructions_need():
    compare("host", products(rounded if "avx512bf16" in with_bfloat16(host()).features else exact, rounded))


def test_the_instruction_keeps_its_tile_in_registers():
    graph = graph_of(ops.placeholder("x", [120, 1024]) @ weights([1024, 256]))
    assembly = str(Build(graph, resolve("x86-64-v4 -mattr=+avx512bf16"), BFLOAT16).emitted)
    loop = max(re.split(r"\n\tj|\n\.LBB", assembly), key=lambda block: block.count("vdpbf16ps"))
    assert len(re.findall(r"vdpbf16ps.*zmm", loop)) >= 96
    assert "(%rsp)" not in loop


def test_the_cache_keeps_precisions_apart(tmp_path):
    graph = graph_of(ops.placeholder("x", [2, 64]) @ weights([64, 64]))
    models = [nk.compile(graph, precision=precision) for precision in ("float32", "bfloat16")]
    models[1].save(tmp_path / "half.kiln")
    full, half = (model.run(random_inputs(graph))["y0"] for model in (models[0], nk.load(tmp_path / "half.kiln")))
    assert 1e-4 < np.abs(full - half).max() / np.abs(full).max() < 1e-2
