"""The nodes that `benchmarks.operators` times."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Tensor:
    """Random, between `low` and `high`."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: str = "float32"
    is_constant: bool = False
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray

    def draw(self, random: np.random.Generator) -> np.ndarray:
        values = random.uniform(self.low, self.high, self.shape)
        return self.finish((values if self.dtype.startswith("float") else np.floor(values)).astype(self.dtype))


def x(*shape: int, **options) -> Tensor:
    return Tensor(shape, **options)


def w(*shape: int, **options) -> Tensor:
    return replace(Tensor(shape, -0.1, 0.1, is_constant=True), **options)


def ints(high: int, *shape: int, dtype: str = "int64", **options) -> Tensor:
    return Tensor(shape, 0, high, dtype, **options)


class Case:
    """An operand is a `Tensor`, None, or else a constant as it is written."""

    def __init__(self, kind: str, *operands: object, results: int = 1, **attributes: object) -> None:
        self.kind, self.operands, self.results, self.attributes = kind, operands, results, attributes

    def build(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        random, feed, constants = np.random.default_rng(0), {}, {}
        names = ["" if each is None else f"in{number}" for number, each in enumerate(self.operands)]
        for name, each in zip(names, self.operands, strict=True):
            if isinstance(each, Tensor):
                (constants if each.is_constant else feed)[name] = each.draw(random)
            elif name:
                constants[name] = np.float32(each) if np.array(each).dtype == np.float64 else np.array(each)
        outputs = [onnx.ValueInfoProto(name=f"out{number}") for number in range(self.results)]
        node = helper.make_node(self.kind, names, [each.name for each in outputs], **self.attributes)
        types = {name: helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in feed.items()}
        inputs = [helper.make_tensor_value_info(name, types[name], feed[name].shape) for name in feed]
        stored = [numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items()]
        graph = helper.make_graph([node], self.kind, inputs, outputs, stored)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), feed


def window(kind: str, picture: Tensor, size: int, stride: int = 1, pad: int = 0, **more: object) -> Case:
    rank = len(picture.shape) - 2
    return Case(kind, picture, kernel_shape=[size] * rank, strides=[stride] * rank, pads=[pad] * 2 * rank, **more)


def conv(picture: Tensor, weights: Tensor, stride: int = 1, pad: int = 0, kind: str = "Conv", **more: object) -> Case:
    rank = len(picture.shape) - 2
    return Case(kind, picture, weights, strides=[stride] * rank, pads=[pad] * 2 * rank, **more)


def resize(picture: Tensor, *sides: int, **attributes: object) -> Case:
    return Case("Resize", picture, None, None, [*picture.shape[:2], *sides], **attributes)


MAP, PHOTO, TOKENS, TABLE = x(1, 96, 56, 56), x(1, 3, 480, 640), x(4, 128, 768), x(1000, 600)
POSITIVE, UNIT = replace(TOKENS, low=0.01, high=9), replace(TOKENS, low=-0.99, high=0.99)
FLAGS, BYTES = ints(2, 4, 128, 768, dtype="bool"), ints(256, 1, 480, 640, 3, dtype="uint8")
_ANY = (
    "Abs Atan Asinh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsNaN LeakyRelu Mish Neg Relu Round"
)
_ANY += " Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu"

CASES = {kind: Case(kind, TOKENS) for kind in _ANY.split()}
CASES |= {kind: Case(kind, POSITIVE) for kind in ("Log", "Reciprocal", "Sqrt")}
CASES |= {kind: Case(kind, UNIT) for kind in ("Acos", "Asin", "Atanh", "Tan")}
CASES |= {kind: Case(kind, TOKENS, POSITIVE) for kind in ("Add", "Div", "Greater", "Max", "PRelu")}
for _kind in ("ReduceSum", "ReduceMax", "ReduceL2", "ReduceLogSumExp"):
    CASES |= {f"{_kind} {axes}": Case(_kind, MAP, axes) for axes in ([1], [2], [3], [2, 3], [0, 1, 2, 3])}
for _kind in ("ArgMax", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization"):
    CASES |= {f"{_kind} rows": Case(_kind, TABLE, axis=1), f"{_kind} channels": Case(_kind, x(1, 21, 128, 128), axis=1)}
    CASES |= {f"{_kind} short rows": Case(_kind, x(50_000, 3), axis=1)}
for _order in ([0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2], [0, 2, 1, 3]):
    CASES[f"Transpose {_order}"] = Case("Transpose", MAP, perm=_order)
for _mode in ("constant", "edge", "reflect", "wrap"):
    CASES[f"Pad {_mode}"] = Case("Pad", MAP, [0, 0, 2, 2] * 2, mode=_mode)
for _mode in ("nearest", "linear", "cubic"):
    CASES |= {f"Resize {_mode} up": resize(MAP, 112, 112, mode=_mode)}
    CASES |= {f"Resize {_mode} down": resize(PHOTO, 224, 224, mode=_mode)}
CASES |= {
    "Acosh": Case("Acosh", replace(POSITIVE, low=1)),
    "Pow": Case("Pow", POSITIVE, TOKENS),
    "Mod": Case("Mod", TOKENS, POSITIVE, fmod=1),
    "Mod integers": Case("Mod", ints(10**6, 400, 500), 7),
    "Add bias": Case("Add", MAP, w(96, 1, 1)),
    "Add short rows": Case("Add", x(100_000, 3), w(3)),
    "Add outer": Case("Add", x(700, 1), x(1, 500)),
    "Add float64": Case("Add", x(400, 500, dtype="float64"), x(400, 500, dtype="float64")),
    "Add tiny": Case("Add", x(8), x(8)),
    "Exp float64": Case("Exp", x(400, 500, dtype="float64")),
    "Tanh float64": Case("Tanh", x(400, 500, dtype="float64")),
    "And": Case("And", FLAGS, FLAGS),
    "Where": Case("Where", FLAGS, TOKENS, 0.0),
    "Clip": Case("Clip", TOKENS, 0.0, 1.0),
    "Cast bytes": Case("Cast", BYTES, to=TensorProto.FLOAT),
    "Cast to float16": Case("Cast", TOKENS, to=TensorProto.FLOAT16),
    "Cast to int64": Case("Cast", TOKENS, to=TensorProto.INT64),
    "MaxPool 3/2": window("MaxPool", MAP, 3, 2, 1),
    "MaxPool 2/2": window("MaxPool", MAP, 2, 2),
    "MaxPool 9/1": window("MaxPool", x(1, 512, 19, 19), 9, 1, 4),
    "MaxPool signal": window("MaxPool", x(1, 64, 8000), 4, 4),
    "MaxPool volume": window("MaxPool", x(1, 32, 16, 32, 32), 2, 2),
    "MaxPool indices": window("MaxPool", MAP, 2, 2, results=2),
    "AveragePool 3/1": window("AveragePool", MAP, 3, 1, 1),
    "AveragePool 7/7": window("AveragePool", MAP, 7, 7),
    "LpPool": window("LpPool", MAP, 3, 2),
    "GlobalAveragePool": Case("GlobalAveragePool", x(1, 2048, 7, 7)),
    "GlobalMaxPool": Case("GlobalMaxPool", MAP),
    "Conv 3": conv(MAP, w(96, 96, 3, 3), pad=1),
    "Conv 1": conv(MAP, w(192, 96, 1, 1)),
    "Conv stem": conv(PHOTO, w(16, 3, 3, 3), 2, 1),
    "Conv to 3": conv(MAP, w(3, 96, 3, 3), pad=1),
    "Conv depthwise": conv(MAP, w(96, 1, 3, 3), pad=1, group=96),
    "Conv depthwise 7": conv(MAP, w(96, 1, 7, 7), pad=3, group=96),
    "Conv blur": conv(PHOTO, w(3, 1, 5, 5), pad=2, group=3),
    "Conv groups of 2": conv(MAP, w(96, 2, 3, 3), pad=1, group=48),
    "Conv groups of 4": conv(MAP, w(96, 4, 3, 3), 2, 1, group=24),
    "Conv groups of 8": conv(MAP, w(96, 8, 3, 3), pad=1, group=12),
    "Conv dilated": conv(x(1, 128, 40, 40), w(128, 128, 3, 3), pad=18, dilations=[18, 18]),
    "Conv signal": conv(x(1, 80, 3000), w(128, 80, 3), pad=1),
    "Conv signal depthwise": conv(x(1, 256, 1000), w(256, 1, 31), pad=15, group=256),
    "ConvTranspose 2/2": conv(MAP, w(96, 48, 2, 2), 2, kind="ConvTranspose"),
    "ConvTranspose 4/2": conv(MAP, w(96, 48, 4, 4), 2, 1, kind="ConvTranspose"),
    "ConvTranspose 3/2": conv(MAP, w(96, 48, 3, 3), 2, 1, kind="ConvTranspose", output_padding=[1, 1]),
    "ConvTranspose signal": conv(x(1, 256, 400), w(256, 128, 16), 8, 4, kind="ConvTranspose"),
    "MatMul": Case("MatMul", TOKENS, w(768, 768)),
    "MatMul of inputs": Case("MatMul", x(500, 400), x(400, 600)),
    "MatMul by a vector": Case("MatMul", x(20_000, 300), x(300)),
    "MatMul by 3 columns": Case("MatMul", x(20_000, 300), w(300, 3)),
    "MatMul of a vector": Case("MatMul", x(2000), x(2000, 1500)),
    "MatMul of 4 rows": Case("MatMul", x(4, 2000), x(2000, 1500)),
    "MatMul small batches": Case("MatMul", x(20_000, 3, 3), x(20_000, 3, 3)),
    "MatMul heads": Case("MatMul", x(12, 128, 64), x(12, 64, 128)),
    "MatMul float64": Case("MatMul", x(300, 300, dtype="float64"), x(300, 300, dtype="float64")),
    "Gemm 1 query": Case("Gemm", x(1, 256), x(20_000, 256), transB=1),
    "Gemm 4 queries": Case("Gemm", x(4, 256), x(20_000, 256), transB=1),
    "Gemm transposed": Case("Gemm", x(2000, 100), x(2000, 200), transA=1),
    "Einsum": Case("Einsum", x(8, 100, 64), x(8, 90, 64), equation="bqd,bkd->bqk"),
    "GRU": Case("GRU", x(100, 2, 128), w(1, 384, 128), w(1, 384, 128), hidden_size=128),
    "LSTM": Case("LSTM", x(60, 8, 96), w(2, 384, 96), w(2, 384, 96), hidden_size=96, direction="bidirectional"),
    "BatchNormalization": Case("BatchNormalization", MAP, w(96), w(96), w(96), w(96, low=1, high=2)),
    "InstanceNormalization": Case("InstanceNormalization", MAP, w(96), w(96)),
    "GroupNormalization": Case("GroupNormalization", MAP, w(96), w(96), num_groups=8),
    "LayerNormalization": Case("LayerNormalization", TOKENS, w(768), w(768)),
    "LRN": Case("LRN", MAP, size=5),
    "CumSum rows": Case("CumSum", TABLE, 1),
    "CumSum columns": Case("CumSum", TABLE, 0, reverse=1),
    "TopK 5": Case("TopK", TABLE, [5], results=2),
    "TopK 300": Case("TopK", x(1, 30_000), [300], results=2),
    "TopK all": Case("TopK", x(20, 2000), [2000], results=2),
    "TopK columns": Case("TopK", TABLE, [3], axis=0, results=2),
    "Unique": Case("Unique", ints(20_000, 50_000)),
    "NonZero": Case("NonZero", FLAGS),
    "Compress": Case("Compress", TABLE, ints(2, 1000, dtype="bool"), axis=0),
    "NonMaxSuppression": Case(
        "NonMaxSuppression", x(1, 3000, 4, low=1, high=99), x(1, 10, 3000), [100], [0.5], [1.5], center_point_box=1
    ),
    "Gather rows": Case("Gather", w(30_000, 384), ints(30_000, 4, 128)),
    "Gather columns": Case("Gather", TABLE, ints(600, 300), axis=1),
    "GatherElements": Case("GatherElements", TABLE, ints(600, 1000, 200), axis=1),
    "GatherND": Case("GatherND", TOKENS, ints(4, 500, 2)),
    "ScatterND": Case("ScatterND", TABLE, ints(1000, 200, 1), x(200, 600), reduction="add"),
    "ScatterElements": Case("ScatterElements", TABLE, ints(600, 1000, 50), x(1000, 50), axis=1, reduction="add"),
    "OneHot": Case("OneHot", ints(100, 5000), 100, [0.0, 1.0]),
    "Concat channels": Case("Concat", MAP, MAP, axis=1),
    "Concat short rows": Case("Concat", x(50_000, 2), x(50_000, 2), axis=1),
    "Split": Case("Split", TOKENS, axis=2, num_outputs=3, results=3),
    "Slice": Case("Slice", MAP, [3, 3], [50, 50], [2, 3]),
    "Slice steps": Case("Slice", PHOTO, [0, 1], [480, 640], [2, 3], [2, 2]),
    "Slice backwards": Case("Slice", PHOTO, [-1], [-999], [3], [-1]),
    "Slice a colour": Case("Slice", x(480, 640, 3), [1], [2], [2]),
    "Tile": Case("Tile", x(50, 90, 20), [3, 1, 4]),
    "Expand": Case("Expand", x(1, 96, 1, 1), [4, 96, 56, 56]),
    "Trilu": Case("Trilu", TABLE),
    "Transpose bytes to planes": Case("Transpose", BYTES, perm=[0, 3, 1, 2]),
    "Transpose planes": Case("Transpose", PHOTO, perm=[0, 2, 3, 1]),
    "Transpose to planes": Case("Transpose", x(1, 480, 640, 3), perm=[0, 3, 1, 2]),
    "DepthToSpace": Case("DepthToSpace", MAP, blocksize=2, mode="CRD"),
    "SpaceToDepth": Case("SpaceToDepth", MAP, blocksize=2),
    "Resize antialias": resize(PHOTO, 224, 224, mode="linear", antialias=1),
    "GridSample": Case("GridSample", MAP, x(1, 56, 56, 2, low=-1, high=1)),
    "GridSample photo": Case("GridSample", PHOTO, x(1, 200, 300, 2, low=-1, high=1), padding_mode="border"),
    "RoiAlign": Case(
        "RoiAlign", MAP, x(50, 4, low=0, high=55, finish=np.sort), ints(1, 50), output_height=7, output_width=7
    ),
    "Col2Im": Case("Col2Im", x(1, 144, 900), [32, 32], [3, 3]),
    "QuantizeLinear": Case("QuantizeLinear", TOKENS, 0.02, np.uint8(128)),
    "DequantizeLinear": Case("DequantizeLinear", BYTES, 0.02, np.uint8(128)),
    "DynamicQuantizeLinear": Case("DynamicQuantizeLinear", TOKENS, results=3),
    "MatMulInteger": Case(
        "MatMulInteger", ints(256, 128, 768, dtype="uint8"), w(768, 768, low=-60, high=60, dtype="int8")
    ),
    "DFT": Case("DFT", x(100, 512, 1)),
    "STFT": Case("STFT", x(1, 48_000, 1), 160, w(400), 400),
}
