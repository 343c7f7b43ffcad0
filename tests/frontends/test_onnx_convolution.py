import random

import numpy as np
import pytest

import netkiln as nk
from netkiln.frontends.onnx import import_model
from netkiln.ops.linear import CONV
from tests.frontends.onnx_models import (
    assert_same,
    check_node,
    floats,
    ints,
    node_model,
    run,
    run_onnx_reference,
    run_onnxruntime,
)


def draw(pick, rank, low, high):
    return [pick.randint(low, high) for _ in range(rank)]


@pytest.mark.parametrize("seed", range(9))
def test_conv(seed):
    pick = random.Random(seed)
    rank, group = seed % 3 + 1, pick.choice([1, 2, 3])
    inputs, outputs = pick.choice([1, 1, 3]), pick.choice([1, 2, 5])
    x = floats(2, group * inputs, *draw(pick, rank, 5, 8))
    weights = floats(group * outputs, inputs, *draw(pick, rank, 1, 3))
    bias = pick.choice([None, floats(group * outputs)])
    window = {
        "strides": draw(pick, rank, 1, 3),
        "dilations": draw(pick, rank, 1, 2),
        "pads": draw(pick, 2 * rank, 0, 2),
    }
    constant = pick.choice([(), (1, 2)])
    opset = pick.choice([7, 11, 22])
    check_node("Conv", x, weights, bias, group=group, symbolic=seed % 2, constant=constant, opset=opset, **window)


@pytest.mark.parametrize("seed", range(6))
def test_conv_auto_pad(seed):
    pick = random.Random(seed)
    x, weights = floats(1, 2, *draw(pick, 2, 7, 10)), floats(3, 2, *draw(pick, 2, 1, 4))
    window = {"strides": draw(pick, 2, 1, 3), "dilations": draw(pick, 2, 1, 2)}
    auto_pad = ["SAME_UPPER", "SAME_LOWER", "VALID"][seed % 3]
    check_node("Conv", x, weights, auto_pad=auto_pad, symbolic=seed % 2, peer=run_onnx_reference, **window)


@pytest.mark.parametrize("seed", range(9))
def test_conv_transpose(seed):
    pick = random.Random(seed)
    rank, group = seed % 3 + 1, pick.choice([1, 2, 3])
    inputs, outputs = pick.choice([1, 3]), pick.choice([1, 2])
    x = floats(2, group * inputs, *draw(pick, rank, 5, 6))
    weights = floats(group * inputs, outputs, *draw(pick, rank, 1, 5))
    strides = draw(pick, rank, 1, 3)
    check_node(
        "ConvTranspose",
        x,
        weights,
        pick.choice([None, floats(group * outputs)]),
        group=group,
        strides=strides,
        dilations=draw(pick, rank, 1, 3),
        pads=draw(pick, 2 * rank, 0, 2),
        output_padding=[pick.randrange(stride) for stride in strides],
        constant=pick.choice([(), (1, 2)]),
        symbolic=seed % 2,
    )


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("output_shape", [None, [8, 13]])
def test_conv_transpose_chooses_its_pads(auto_pad, output_shape):
    x, weights = floats(1, 2, 4, 5), floats(2, 3, 3, 4)
    check_node("ConvTranspose", x, weights, strides=[2, 3], auto_pad=auto_pad, output_shape=output_shape, symbolic=True)


@pytest.mark.parametrize("kernel, stride, dilation", [(3, 2, 1), (1, 3, 1), (3, 2, 2), (4, 4, 3)])
def test_conv_transpose_takes_a_nan_only_as_far_as_its_taps(kernel, stride, dilation):
    x, weights = floats(1, 2, 5, 5), floats(2, 3, kernel, kernel)
    x[0, 1, 2, 3] = np.nan
    model, feed = node_model("ConvTranspose", x, weights, strides=[stride] * 2, dilations=[dilation] * 2)
    (found,), (expected,) = nk.compile(model).run(feed).values(), run_onnxruntime(model, feed)
    assert np.isnan(found).sum() == 3 * kernel**2
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_conv_transpose_multiplies_no_inserted_zeros():
    model, _ = node_model("ConvTranspose", floats(1, 6, 50), floats(6, 3, 16), strides=[8], pads=[4, 4])
    (conv,) = [node for node in import_model(model).nodes if node.op is CONV]
    assert conv.inputs[1].size == 6 * 3 * 16
    assert conv.output.shape[1] == 51


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_float16_rounds_once(op_type):
    arrays = [floats(*shape, dtype=np.float16) for shape in [(1, 16, 6, 6), (16, 16, 3, 3), (16,)]]
    (expected,) = run_onnxruntime(*node_model(op_type, *(array.astype(np.float32) for array in arrays)))
    assert_same(run(*node_model(op_type, *arrays)), [expected.astype(np.float16)], rtol=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_deform_conv(seed):
    pick = random.Random(seed)
    group, offset_group = pick.choice([1, 2]), pick.choice([1, 2])
    x, weights = floats(2, 4, 6, 7), floats(6, 4 // group, 2, 3)
    window = {"strides": draw(pick, 2, 1, 2), "dilations": draw(pick, 2, 1, 2), "pads": draw(pick, 4, 0, 1)}
    places = run_onnxruntime(*node_model("Conv", x, weights, group=group, **window))[0].shape[2:]
    offset, mask = 2 * floats(2, offset_group * 12, *places), pick.choice([None, floats(2, offset_group * 6, *places)])
    options = {"group": group, "offset_group": offset_group, "symbolic": seed % 2, "opset": 19}
    check_node("DeformConv", x, weights, offset, floats(6), mask, **options, **window)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_col2im(rank):
    image, block = [5, 6, 4][:rank], [2, 3, 1][:rank]
    blocks = np.prod([size + 3 - 2 * (taps - 1) - 1 for size, taps in zip(image, block, strict=True)] // ints(2) + 1)
    window = {"pads": [1] * rank + [2] * rank, "strides": [2] * rank, "dilations": [2] * rank}
    columns = floats(2, 3 * np.prod(block), blocks)
    options = {"constant": [2], "symbolic": rank == 2, "peer": run_onnx_reference}
    check_node("Col2Im", columns, ints(*image), ints(*block), **options, **window)


@pytest.mark.parametrize("length", [0, 1, 7])
@pytest.mark.parametrize("has_past", [False, True])
def test_causal_conv(length, has_past):
    arrays = floats(2, 3, length), floats(3, 1, 3), floats(3), floats(2, 3, 4) if has_past else None
    options = {"opset": 29, "outputs": 2, "symbolic": has_past, "peer": run_onnx_reference}
    check_node("CausalConvWithState", *arrays, dilation=2, activation="silu", **options)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"group": 3}, "channels"),
        ({"group": 0}, "groups"),
        ({"kernel_shape": [2, 2]}, "kernel_shape"),
        ({"pads": [1, 1]}, "pads"),
        ({"pads": [-1, 0, 0, 0]}, "pads"),
        ({"strides": [0, 1]}, "positive"),
        ({"dilations": [1]}, "dilations"),
        ({"auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_malformed_windows_are_refused(op_type, attributes, message):
    with pytest.raises(nk.Error, match=message):
        run(*node_model(op_type, floats(1, 4, 5, 5), floats(4, 4, 3, 3), **attributes))


def test_a_picture_smaller_than_the_kernel_is_an_error_of_the_run():
    with pytest.raises(nk.Error, match="shorter than the window"):
        run(*node_model("Conv", floats(1, 4, 2, 5), floats(4, 4, 3, 3), symbolic=True))
