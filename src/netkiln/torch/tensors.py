"""The operators that make tensors, views and copies. None computes anything."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from netkiln.formats.abi import ALIGNMENT
from netkiln.torch.layouts import Ints, dense_strides
from netkiln.torch.memory import (
    CPU_KEY,
    LARGE,
    bits_of,
    checked_address,
    fill_storage,
    host_view,
    new_storage,
    note_write,
    resize_storage,
    span,
    storage_at,
)

# Makes a tensor whose elements are not yet set, and gives their address too.
Blank: TypeAlias = Callable[[], tuple[Tensor, int]]

aten = torch.ops.aten
_MOST_BLANKS = 4096
_NUMBERS: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
    torch.int32: ctypes.c_int32,
    torch.int64: ctypes.c_int64,
    torch.bool: ctypes.c_bool,
}
_without_storage = torch._C._acc.create_empty_tensor


def _on_cpu(op: Any) -> Callable[..., Any]:
    """The CPU's kernel for `op`, which must touch nothing but sizes, strides and storages."""
    return partial(op._handle.redispatch_boxed, CPU_KEY)


_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_as_strided = _on_cpu(aten.as_strided.default)
_set_storage = _on_cpu(aten.set_.source_Storage_storage_offset)


def blank(shape: Ints, strides: Ints, dtype: torch.dtype, device: torch.device) -> Blank:
    nbytes = span(shape, strides) * dtype.itemsize

    def on_cpu() -> tuple[Tensor, int]:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor, tensor.data_ptr()

    def contiguous() -> tuple[Tensor, int]:
        tensor = _without_storage(shape, dtype)
        return tensor, fill_storage(tensor.untyped_storage(), nbytes, device)

    def small() -> tuple[Tensor, int]:
        """The same with no call of a Python function, since most of a language model's operators come here."""
        tensor = _without_storage(shape, dtype)
        storage = tensor.untyped_storage()
        storage.netkiln_memory = room = room_type()  # type: ignore[attr-defined]
        address = (ctypes.addressof(room) + ALIGNMENT - 1) & -ALIGNMENT
        storage._swap_data_ptr_(storage_at(address, device, nbytes))  # type: ignore[attr-defined]
        return tensor, address

    def strided() -> tuple[Tensor, int]:
        tensor = torch.empty(0, dtype=dtype, device=device) if device.type == "cpu" else _without_storage((), dtype)
        return _set_storage(tensor, new_storage(nbytes, device), 0, shape, strides), tensor.data_ptr()

    if device.type == "cpu":
        return on_cpu if nbytes < 16 * LARGE else strided
    if not nbytes:
        return strided
    if strides != dense_strides(shape, range(len(shape))):
        return partial(_reordered, blank((span(shape, strides),), (1,), dtype, device), shape, strides)
    if nbytes >= LARGE:
        return contiguous
    room_type = ctypes.c_char * (-(-nbytes // ALIGNMENT) * ALIGNMENT + ALIGNMENT)
    return small


def _reordered(flat: Blank, shape: Ints, strides: Ints) -> tuple[Tensor, int]:
    tensor, address = flat()
    return _reinterpret(tensor, shape, strides, 0), address


def own_device(device: torch.device | None = None) -> torch.device:
    if device is not None and device.index:
        raise RuntimeError(f"there is no device {device}: netkiln has one, with the index 0")
    return torch.device(torch._C._get_privateuse1_backend_name(), 0)


def _strides_for(size: Sequence[int], memory_format: torch.memory_format | None) -> Ints:
    if memory_format in (None, torch.contiguous_format):
        return dense_strides(tuple(size), range(len(size)))
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def _check_sizes(size: Sequence[int], stride: Sequence[int]) -> None:
    if len(size) != len(stride):
        raise RuntimeError(
            f"dimensionality of sizes ({len(size)}) must match dimensionality of strides ({len(stride)})"
        )
    if min(size, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(size)}: {list(size)}")
    if min(stride, default=0) < 0:
        raise RuntimeError(f"Negative strides are not supported, got strides: {list(stride)}")
    if max(math.prod(size), *stride, 0) >= 2**63:
        raise RuntimeError(f"Storage size calculation overflowed with sizes={list(size)}")


@lru_cache(_MOST_BLANKS)
def _checked_blank(size: Ints, layout: Ints | torch.memory_format | None, dtype: torch.dtype, device: Any) -> Blank:
    strides = layout if isinstance(layout, tuple) else _strides_for(size, layout)
    _check_sizes(size, strides)
    return blank(size, strides, dtype, own_device(device))


def empty(size: Sequence[int], stride: Sequence[int] | None = None, **options: Any) -> Tensor:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    layout = options.get("memory_format") if stride is None else tuple(stride)
    dtype = options.get("dtype") or torch.get_default_dtype()
    return _checked_blank(tuple(size), layout, dtype, options.get("device"))()[0]


@lru_cache(_MOST_BLANKS)
def _blank_like(shape: Ints, strides: Ints, dtype: torch.dtype, memory_format: Any) -> tuple[Blank, bool]:
    """Also tells whether the elements lie in the same places."""
    like = torch.empty_strided(shape, strides, device="meta")
    own = torch.empty_like(like, memory_format=memory_format or torch.preserve_format).stride()
    return blank(tuple(shape), own, dtype, own_device()), own == strides


def clone(x: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    make, lies_alike = _blank_like(x.shape, x.stride(), x.dtype, memory_format)
    copy, address = make()
    if x.is_neg() or x.is_conj():
        copy.copy_(x)
    elif lies_alike:
        ctypes.memmove(address, checked_address(x), x.nbytes)
    else:
        copy_bits(x, copy)
    return copy


def set_storage(x: Tensor, storage: UntypedStorage, offset: int, size: Sequence[int], stride: Ints = ()) -> Tensor:
    """PyTorch cannot grow a storage that it has no allocator for, so that is done first."""
    stride = stride or _strides_for(size, None)
    _check_sizes(size, stride)
    needed = (offset + span(size, stride)) * x.element_size()
    if 0 not in size and needed > storage.nbytes() and storage.device == x.device:
        resize_storage(storage, needed)
    _set_storage(x, storage, offset, size, stride)
    return x


def resize_(x: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    if memory_format is None and tuple(size) == x.shape:
        return x
    return set_storage(x, x.untyped_storage(), int(x.storage_offset()), size, _strides_for(size, memory_format))


def check_writable(shape: Sequence[int], strides: Sequence[int]) -> None:
    if 0 not in shape and any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def copy_bits(source: Tensor, target: Tensor) -> None:
    """Between tensors of one type, on the device or the CPU. They may overlap, and `source` broadcasts."""
    if source.shape != target.shape:
        torch.empty(source.shape, device="meta").expand(target.shape)  # for its error
    if not target.numel():
        return
    note_write(target.untyped_storage())
    if source.shape == target.shape and source.is_contiguous() and target.is_contiguous():
        ctypes.memmove(checked_address(target), checked_address(source), target.nbytes)
    else:
        np.copyto(bits_of(target), bits_of(source))


def item(x: Tensor) -> Any:
    if x.numel() != 1:
        raise RuntimeError(f"a Tensor with {x.numel()} elements cannot be converted to Scalar")
    if number := _NUMBERS.get(x.dtype):
        return number.from_address(checked_address(x)).value
    return host_view(x).item()


@lru_cache(_MOST_BLANKS)
def _reach(size: Ints, stride: Ints) -> int:
    """The span of a view that needs no more checks than that it lies within its storage, or else 0."""
    return span(size, stride) if len(size) == len(stride) and min((*size, *stride), default=0) >= 0 else 0


def as_strided(x: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Tensor:
    """Every transpose and slice comes here, and asking the dispatcher for the CPU's kernel takes twice as long."""
    shape, steps, own = tuple(size), tuple(stride), x.storage_offset()
    first = own if offset is None else offset
    reach = _reach(shape, steps)
    fits = reach and first >= 0 and (first + reach) * x.itemsize <= x.untyped_storage().nbytes()
    view: Tensor = _reinterpret(x, shape, steps, first - own) if fits else _as_strided(x, size, stride, offset)
    return view


_METADATA = (
    *(aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default),
    *(aten.set_.source_Tensor, aten.set_.source_Storage),
)
KERNELS: dict[Any, Callable[..., Any]] = {
    **{op: _on_cpu(op) for op in _METADATA},
    aten.as_strided.default: as_strided,
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty,
    aten.clone.default: clone,
    aten.resize_.default: resize_,
    aten.set_.source_Storage_storage_offset: set_storage,
    aten.set_.default: lambda x: set_storage(x, new_storage(0, x.device), 0, [0]),
    aten._lazy_clone.default: clone,  # a write would need an allocator for the copy
    aten._local_scalar_dense.default: item,
    # With this, `nn.TransformerEncoder` masks its padding, and does not pack its input into a nested tensor.
    aten._nested_tensor_from_mask_left_aligned.default: lambda x, mask: False,
    aten.record_stream.default: lambda x, stream: None,
    # With this, `module.to` keeps each parameter's object, and so weights that are tied.
    aten._has_compatible_shallow_copy_type.default: lambda a, b: not (a.is_meta or b.is_meta or a.is_sparse),
}
