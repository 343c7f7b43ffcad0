"""The older names, each of which is a line over an operator of PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from netkiln.compat.npu.registry import OPERATORS, Maybe, Pair, Triple, operator, refuse, type_of, writing
from netkiln.frontends.aten.errors import Invalid

Sizes = Sequence[int]
_ND = 2


def npu_format_cast(input: Tensor, acl_format: Any, customize_dtype: object = None) -> Tensor:
    """A format changes how an NPU stores the values, and nothing that PyTorch sees."""
    if input.device.type != "npu":
        raise Invalid(f"npu_format_cast takes a tensor on npu, not on {input.device}")
    return input


def empty_with_format(
    size: Sizes, dtype: torch.dtype | None = None, device: Any = "npu", acl_format: int = _ND
) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


OPERATORS |= {
    "npu_format_cast": npu_format_cast,
    "npu_format_cast_": npu_format_cast,
    "get_npu_format": lambda self: _ND,
    "empty_with_format": empty_with_format,
}


@operator
def npu_dtype_cast(self: Tensor, dtype: torch.dtype) -> Tensor:
    return self.to(type_of(dtype, self.dtype))


@writing("self")
def copy_memory_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return self.copy_(src)


@writing("self")
def one_(self: Tensor) -> Tensor:
    return self.fill_(1)


@operator
def npu_transpose(self: Tensor, perm: Sizes, require_contiguous: bool = True) -> Tensor:
    return self.permute(*perm).contiguous()


@operator
def npu_reshape(self: Tensor, shape: Sizes, can_refresh: bool = False) -> Tensor:
    return self.reshape(shape).clone()


@operator
def npu_confusion_transpose(self: Tensor, perm: Sizes, shape: Sizes, transpose_first: bool) -> Tensor:
    return (self.permute(*perm).reshape(shape) if transpose_first else self.reshape(shape).permute(*perm)).contiguous()


@operator
def npu_broadcast(self: Tensor, size: Sizes) -> Tensor:
    return self.expand(size).contiguous()


@operator
def npu_slice(self: Tensor, offsets: Sizes, size: Sizes) -> Tensor:
    return self[tuple(slice(at, None if n < 0 else at + n) for at, n in zip(offsets, size, strict=True))].clone()


@operator
def npu_indexing(
    self: Tensor,
    begin: Sizes,
    end: Sizes,
    strides: Sizes,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """TensorFlow's strided slice, in which each mask has a bit for each entry."""

    def item(n: int) -> Any:
        kinds = (ellipsis_mask, ...), (new_axis_mask, None), (shrink_axis_mask, begin[n])
        bounds = None if begin_mask >> n & 1 else begin[n], None if end_mask >> n & 1 else end[n]
        return next((each for mask, each in kinds if mask >> n & 1), slice(*bounds, strides[n]))

    return self[tuple(map(item, range(len(begin))))].clone(memory_format=torch.contiguous_format)


@operator
def npu_pad(input: Tensor, paddings: Sizes) -> Tensor:
    pairs = list(zip(paddings[::2], paddings[1::2], strict=True)) + [(0, 0)] * (input.ndim - len(paddings) // 2)
    return functional.pad(input, [size for pair in reversed(pairs) for size in pair])


@operator
def npu_one_hot(
    self: Tensor, num_classes: int = -1, depth: int = 1, on_value: float = 1, off_value: float = 0
) -> Tensor:
    """`num_classes` is the new axis."""
    is_hot = self[..., None] == torch.arange(depth, device=self.device)
    return torch.where(is_hot, float(on_value), float(off_value)).movedim(-1, num_classes).contiguous()


@operator
def npu_gather_sparse_index(input: Tensor, index: Tensor) -> Tensor:
    return functional.embedding(index, input)


@writing("self")
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return self.index_put_(indices.unbind(-1), updates)


@operator
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return self.index_put(indices.unbind(-1), updates)


@writing("self")
def scatter_update_(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Each of the batch is written along `axis`, from its own index on."""
    refuse(indices_of_two_axes=indices.ndim > 1)
    batch, steps = (torch.arange(updates.shape[each], device=self.device) for each in (0, axis))
    self.movedim(axis, 1).index_put_((batch[:, None], indices[:, None] + steps), updates.movedim(axis, 1))
    return self


@operator
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(self.clone(), indices, updates, axis)


@operator
def npu_max(self: Tensor, dim: int, keepdim: bool = False) -> Pair:
    values, indices = self.max(dim, keepdim)
    return values, indices.int()


@operator
def npu_min(self: Tensor, dim: int, keepdim: bool = False) -> Pair:
    values, indices = self.min(dim, keepdim)
    return values, indices.int()


@operator
def npu_sort_v2(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    return self.sort(dim, descending).values


@operator
def npu_linear(input: Tensor, weight: Tensor, bias: Maybe = None) -> Tensor:
    return functional.linear(input, weight, bias)


@operator
def npu_bmmV2(self: Tensor, mat2: Tensor, output_sizes: Sizes) -> Tensor:
    return (self @ mat2).view(output_sizes) if output_sizes else self @ mat2


@operator
def npu_convolution(
    input: Tensor, weight: Tensor, bias: Maybe, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    return torch.convolution(input, weight, bias, stride, padding, dilation, False, [0] * (input.ndim - 2), groups)


@operator
def npu_convolution_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Maybe,
    padding: Sizes,
    output_padding: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    return torch.convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


OPERATORS |= {
    "npu_conv2d": npu_convolution,
    "npu_conv3d": npu_convolution,
    "npu_conv_transpose2d": npu_convolution_transpose,
}


@operator
def npu_silu(self: Tensor) -> Tensor:
    return functional.silu(self)


@writing("self")
def npu_silu_(self: Tensor) -> Tensor:
    return functional.silu(self, inplace=True)


@operator
def npu_mish(self: Tensor) -> Tensor:
    return functional.mish(self)


@operator
def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    return -(labels * self.log_softmax(-1)).sum(-1)


@operator
def npu_dropout_with_add_softmax(self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int) -> Triple:
    weights = x1.add(self, alpha=alpha).softmax(dim)
    dropped, mask = torch.native_dropout(weights, prob, True)
    return mask, weights, dropped


@operator
def batch_norm_reduce(input: Tensor, eps: float) -> Pair:
    if input.ndim < 2:
        raise Invalid(f"batch_norm_reduce needs a batch and channels, not a {input.ndim}-dim input tensor")
    wide, axes = input.float(), [0, *range(2, input.ndim)]
    return wide.sum(axes), wide.square().sum(axes)


@writing("running_mean", "running_var")
def batch_norm_gather_stats_update(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> Pair:
    """`mean` and `invstd` are in fact each process's results from `batch_norm_reduce`."""
    average, square = (each.float().sum(0) / counts.float().sum() for each in (mean, invstd))
    variance = square - average.square()
    for running, latest in ((running_mean, average), (running_var, variance)):
        if running is not None:
            running.lerp_(latest.to(running.dtype), momentum)
    return average.to(mean.dtype), (variance + eps).rsqrt().to(mean.dtype)
