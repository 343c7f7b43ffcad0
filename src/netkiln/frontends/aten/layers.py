"""The conventions that PyTorch's layers share: batches that may be left out, windows, and wanted gradients."""

from collections.abc import Sequence
from typing import TypeAlias

from netkiln import ops
from netkiln.frontends.aten.arguments import fixed, require
from netkiln.ir import Shape, Size, Value, dim
from netkiln.ops.linear import Window

Sizes: TypeAlias = Sequence[Size]


def batched(x: Value, rank: int) -> Value:
    """`x` as (batch, channels, *spatial), where there are `rank` spatial axes."""
    require(x.rank in (rank + 1, rank + 2), f"Expected a {rank + 1}D or {rank + 2}D input, but got {x.type}")
    return x if x.rank == rank + 2 else ops.expand_dims(x, 0)


def each_axis(sizes: Sizes | int, rank: int, role: str) -> Shape:
    """One size may stand for all."""
    given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    require(len(given) in (1, rank), f"{role} must be a single integer or a list of {rank}, but got {list(given)}")
    return given * rank if len(given) == 1 else given


def sliding_window(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes | int, dilation: Sizes | int) -> Window:
    parts = {"kernel_size": kernel, "stride": stride, "dilation": dilation}
    sizes = [[fixed(size, role) for size in each_axis(part, rank, role)] for role, part in parts.items()]
    pads = each_axis(padding, rank, "padding")
    require(all(dim.bounds(pad)[1] >= 0 for pad in pads), "negative padding is not supported")
    return ops.window(sizes[0], sizes[1], sizes[2], [(pad, pad) for pad in pads])


def only(wanted: Sequence[bool], *gradients: Value | None) -> list[Value | None]:
    return [gradient if is_wanted else None for is_wanted, gradient in zip(wanted, gradients, strict=True)]


def linear(x: Value, weights: Value, bias: Value | None = None) -> Value:
    product = x @ ops.transpose(weights, [1, 0])
    return product if bias is None else product + bias
