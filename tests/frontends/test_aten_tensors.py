"""The table's operators on tensors, with symbolic sizes and weak numbers, against PyTorch's CPU kernels."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

import netkiln as nk
from netkiln import ops
from netkiln.base.errors import ModelError
from netkiln.frontends.aten import registry
from netkiln.frontends.aten.decompositions import decompositions
from netkiln.frontends.aten.dtypes import Weak, from_torch, tensor_of, to_torch
from netkiln.ops.reference import evaluate

aten = torch.ops.aten
INF, NAN = math.inf, math.nan
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]


def lowered(op, *args, general=True, **kwargs):
    """With `general`, sizes above 1 are symbols, and numbers are inputs wherever the table allows it."""
    arrays, inputs = {}, []

    def as_input(x):
        shape = [f"size{size}" if general and size > 1 else size for size in x.shape]
        inputs.append(ops.placeholder(str(len(inputs)), shape, from_torch(x.dtype)))
        arrays[inputs[-1].name] = np.array(x.tolist(), from_torch(x.dtype)).reshape(x.shape)
        return inputs[-1]

    def as_argument(name, argument):
        if general and name in registry.weak_arguments(op) and isinstance(argument, int | float):
            return Weak(as_input(torch.from_numpy(np.array(argument))))
        return tree_map(lambda x: as_input(x) if isinstance(x, torch.Tensor) else x, argument)

    args = [as_argument(each.name, argument) for each, argument in zip(op._schema.arguments, args, strict=False)]
    kwargs = {name: as_argument(name, argument) for name, argument in kwargs.items()}
    results = tree_leaves(registry.lower(op, args, kwargs))
    found = evaluate(nk.Graph(inputs, {str(n): tensor_of(each) for n, each in enumerate(results)}), arrays)
    return [torch.tensor(x.tolist(), dtype=to_torch(x.dtype)).reshape(x.shape) for x in found.values()]


def check(op, *args, **kwargs):
    expected = [torch.as_tensor(each) for each in tree_leaves(op(*args, **kwargs))]
    for general in (True, False):
        torch.testing.assert_close(lowered(op, *args, general=general, **kwargs), expected, equal_nan=True)


def numbers(*shape):
    count = math.prod(shape)
    return torch.randperm(count, generator=torch.Generator().manual_seed(count)).reshape(shape) - count / 3


def test_importing_netkiln_does_not_import_torch():
    code = "import sys, netkiln; netkiln.compile; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_entry_tells_which_numbers_may_vary():
    weak = {op: registry.weak_arguments(op) for op in registry.supported()}
    assert weak[torch.ops.aten.add.Tensor] >= {"other", "alpha"}
    assert weak[torch.ops.aten.abs.default] == set()


def test_every_entry_names_an_operator():
    known = {name for op in registry.supported() for name in (op._schema.name, f"{op._schema.name}.{op._overloadname}")}
    assert [name for name in registry._table() if name not in known and not name.startswith("netkiln::")] == []


@pytest.mark.parametrize(
    ("op", "functional"),
    [
        (aten.add_.Tensor, aten.add.Tensor),
        (aten.max.dim_max, aten.max.dim),
        (aten.pow_.Scalar, aten.pow.Tensor_Scalar),
        (aten.normal_.default, aten.normal_functional.default),
        (aten.arange.start_out, aten.arange.start_step),
        (aten.__ilshift__.Tensor, aten.__lshift__.Tensor),
    ],
)
def test_functional_overloads(op, functional):
    assert registry.functional_of(op) is functional


x, index = numbers(2, 4, 4, 4), torch.tensor([1, 0])
DECOMPOSED = {
    aten._addmm_activation.default: (numbers(4), numbers(4, 4), numbers(4, 4)),
    aten._chunk_cat.default: ([x, x], 1, 3),
    aten._unsafe_masked_index.default: (numbers(4), index > 0, [index], 1.0),
    aten._unsafe_masked_index_put_accumulate.default: (numbers(4), index > 0, [index], numbers(2)),
    aten._weight_norm_interface.default: (x, numbers(2, 1, 1, 1)),
    aten.channel_shuffle.default: (x, 2),
    aten.logit_backward.default: (x, x),
    aten.max_unpool2d.default: (numbers(1, 1, 2), index[None, None], [2, 2]),
    aten.max_unpool3d.default: (numbers(1, 1, 1, 2), index[None, None, None], [2, 2, 4], [2, 2, 2], [0, 0, 0]),
    aten.multi_margin_loss.default: (numbers(2, 4), index),
    aten.multilabel_margin_loss_forward.default: (numbers(2), index, 1),
    aten.pixel_shuffle.default: (x, 2),
    aten.pixel_unshuffle.default: (x, 2),
    aten.rot90.default: (x,),
}


@pytest.mark.parametrize("op", decompositions(), ids=str)
def test_decompositions_end_in_entries(op):
    tensors = [each for each in tree_leaves(DECOMPOSED[op]) if isinstance(each, torch.Tensor)]

    def apply(*traced):
        rest = iter(traced)
        return op(*tree_map(lambda each: next(rest) if isinstance(each, torch.Tensor) else each, DECOMPOSED[op]))

    graph = make_fx(apply, decompositions(), "fake")(*(each.clone() for each in tensors)).graph
    used = {registry.functional_of(node.target) for node in graph.nodes if hasattr(node.target, "_schema")}
    assert used
    assert [each for each in used if not registry.supports(each)] == []


tensors = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype),
    st.sampled_from([3, [5], [1, 2, 7], [[7], [-4]]]),
    st.sampled_from(DTYPES),
)
BINARY = ("add", "sub", "mul", "div", "remainder", "fmod", "eq", "lt", "ge", "copysign", "bitwise_and")


@settings(max_examples=400)
@given(st.sampled_from(BINARY), tensors, tensors | st.sampled_from([True, 2, -3, 2.5]))
def test_type_promotion(name, a, b):
    op = getattr(getattr(aten, name), "Tensor" if isinstance(b, torch.Tensor) else "Scalar")
    try:
        op(a, b)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            lowered(op, a, b)
    else:
        check(op, a, b)


EDGES = torch.tensor([-INF, -7.5, -2, -1, -0.1, -0.0, 0, 0.1, 1, 2, 7.5, INF, NAN])


@pytest.mark.parametrize(
    "name",
    ["atan2", "copysign.Tensor", "floor_divide", "fmax", "hypot", "logaddexp", "nextafter", "xlogy.Tensor"],
)
def test_binary_operators_at_their_edges(name):
    packet, _, overload = name.partition(".")
    check(getattr(getattr(aten, packet), overload or "default"), EDGES[:, None], EDGES)


SPECIAL = ["digamma", "erfc", "erfinv", "frac", "i0", "lgamma", "logit", "nan_to_num", "sign", "signbit", "sinc"]
SPECIAL += [f"special_{name}" for name in ("entr", "erfcx", "i0e", "i1", "i1e", "log_ndtr", "ndtri")]


@pytest.mark.parametrize("name", SPECIAL)
def test_functions_in_float64(name):
    tiny = torch.logspace(-12, 0, 25, dtype=torch.float64)
    points = torch.cat([torch.linspace(-60, 60, 400, dtype=torch.float64), tiny, -tiny, 1 - tiny, EDGES[1:-2].double()])
    op = getattr(aten, name).default
    torch.testing.assert_close(lowered(op, points), [op(points)], rtol=1e-9, atol=1e-14, equal_nan=True)


@st.composite
def selections(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    items = []
    for size in shape[: draw(st.integers(1, len(shape)))]:
        positions = [torch.tensor(each) for each in (-1, [0], [size - 1, -size], [[0], [size - 1], [0]])]
        items.append(draw(st.sampled_from([None, torch.arange(size) == size - 1, *positions])))
    assume(any(item is not None for item in items))
    return numbers(*shape), items


@settings(max_examples=150)
@given(selections(), st.integers(0, 3))
def test_advanced_indexing(selection, skipped):
    x, items = selection
    check(aten.index.Tensor, x, items)
    check(aten.index_put.default, x, items, numbers(*aten.index.Tensor(x, items).shape[skipped:]), True)


bounds = st.none() | st.integers(-8, 8)


@given(st.integers(0, 6), bounds, bounds, st.integers(1, 4))
def test_slices(length, start, end, step):
    x = numbers(2, length)
    check(aten.slice.Tensor, x, 1, start, end, step)
    check(aten.slice_scatter.default, x, -x[:, start:end:step], 1, start, end, step)


x, empty = numbers(3, 4), torch.zeros(0, 4)
gaps = torch.tensor([[2, NAN, 1, 3], [NAN, NAN, NAN, NAN], [4, -INF, 0, INF]])
CASES = [
    (aten.arange.start_step, 0.7, 1.3, 0.01),
    (aten.arange.start_step, 9, -2, -3),
    (aten.bincount.default, torch.tensor([4, 0, 4]), None, 2),
    (aten.cummax.default, gaps, 1),
    (aten.equal.default, x, x.T),
    (aten.equal.default, x, x.clone()),
    (aten.frexp.Tensor, torch.tensor([5e-324, -3.0, 0, INF], dtype=torch.float64)),
    (aten.gcd.default, torch.tensor([12, -18, 0, 7]), torch.tensor([[8], [0]])),
    (aten.histc.default, x, 5),
    (aten.histc.default, empty, 5),
    (aten.isin.Tensor_Tensor, gaps, torch.cat([numbers(90), EDGES])),
    (aten.logcumsumexp.default, torch.tensor([-INF, -900, -901, 900, 0]), 0),
    (aten.masked_scatter.default, x, x > 0, numbers(12)),
    (aten.max.dim, gaps, 1),
    (aten.mean.default, empty),
    (aten.median.default, empty),
    (aten.median.dim, gaps, 1),
    (aten.nanmedian.default, gaps),
    (aten.nonzero.default, empty),
    (aten.prod.dim_int, empty, 0),
    (aten.repeat_interleave.Tensor, torch.tensor([0, 2, 0, 3, 0])),
    (aten.roll.default, empty, [1], [0]),
    (aten.searchsorted.Tensor, torch.zeros(0), x),
    (aten.sort.default, gaps[::2], 1, True),
    (aten.unique_dim.default, torch.tensor([[2, 1], [0, 5], [2, 1]]), 0, True, True, True),
    (aten._cdist_backward.default, numbers(3, 3), x, x.flip(0), 1.5, torch.cdist(x, x.flip(0), 1.5)),
    (aten._pdist_backward.default, numbers(3), x, INF, torch.pdist(x, INF)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case[0]))
def test_cases(case):
    check(*case)


REFUSED = [
    (aten.add.Tensor, x, x.T),
    (aten.amax.default, empty, [0]),
    (aten.arange.start_step, 0, 5, -1),
    (aten.bernoulli.default, x),
    (aten.cat.default, [x, x.T]),
    (aten.floor_divide.default, index, index),
    (aten.gather.default, x, 0, torch.tensor([[-1]])),
    (aten.index.Tensor, x, [torch.tensor([3])]),
    (aten.index.Tensor, x, [index > 0]),
    (aten.index_select.default, x, 0, torch.tensor([-1])),
    (aten.masked_fill.Scalar, x.half(), x > 0, -1e9),
    (aten.masked_scatter.default, x, x > 0, numbers(2)),
    (aten.mm.default, x, x),
    (aten.mm.default, x, x.T.double()),
    (aten.multinomial.default, x, 1),
    (aten.randint.low, 3, 3, [2]),
    (aten.remainder.Scalar, index, 0),
    (aten.select.int, x, 1, 4),
    (aten.sum.dim_IntList, x, [2]),
    (aten.topk.default, x, 5),
    (aten.view.default, x, [5, -1]),
]


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: str(case[0]))
@pytest.mark.parametrize("general", [True, False])
def test_what_pytorch_refuses_is_refused(case, general):
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        case[0](*case[1:])
    with pytest.raises(nk.Error) as ours:
        lowered(*case, general=general)
    if not general and isinstance(ours.value, ModelError):  # found while lowering
        assert isinstance(ours.value, theirs.type)


def test_what_is_missing_is_named():
    with pytest.raises(NotImplementedError, match=r"aten\.geqrf"):
        lowered(aten.geqrf.default, x)
    with pytest.raises(NotImplementedError, match=r"aten\._to_copy.*qint8"):
        lowered(aten._to_copy.default, x, dtype=torch.qint8)


many = torch.zeros(20_000)
RANDOM = [
    (aten.bernoulli.p, many, 0.2),
    (aten.cauchy.default, many, 1.0, 2.0),
    (aten.exponential.default, many, 3.0),
    (aten.geometric.default, many, 0.3),
    (aten.log_normal.default, many),
    (aten.multinomial.default, torch.tensor([3.0, 0, 1, 2]), 20_000, True),
    (aten.multinomial.default, torch.tensor([3.0, 0, 1, 9]).expand(10_000, 4), 2),
    (aten.normal_functional.default, many, 2.0, 3.0),
    (aten.randint.low, -3, 4, [20_000]),
    (aten.random.default, many.to(torch.int8)),
    (aten.randperm.default, 20_000),
    (aten.uniform.default, many, -1.0, 5.0),
]


@pytest.mark.parametrize("case", RANDOM, ids=lambda case: str(case[0]))
def test_distributions(case):
    torch.manual_seed(0)
    ours, theirs = (draws.flatten().sort().values for draws in (*lowered(*case), case[0](*case[1:])))
    gap = torch.searchsorted(ours, theirs, right=True) - torch.searchsorted(theirs, theirs, right=True)
    assert gap.abs().max() / len(ours) < 0.02  # Kolmogorov and Smirnov's bound at a level of 0.001
