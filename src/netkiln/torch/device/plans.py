"""Works out, once for each combination of shapes, strides and types, how an operator's call is to be run."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from netkiln.frontends.aten.complex_numbers import part_type
from netkiln.frontends.aten.registry import weak_arguments
from netkiln.torch.device.kernels import NumberArgument, Request, SizeArgument, Stored, TensorArgument, kernel_for
from netkiln.torch.device.targets import check_cast
from netkiln.torch.launch import IndexOutOfRange, Launch
from netkiln.torch.layouts import Ints, broadcast_strides, dense_order, dense_strides, layout_of, merge_axes
from netkiln.torch.memory import CPU, span
from netkiln.torch.tensors import Blank, blank, own_device

# These are part of a layer's definition. They do not change between calls, and its kernel is faster for knowing them.
_STRUCTURAL = frozenset({"stride", "padding", "dilation", "output_padding", "groups", "kernel_size"})
# Element-wise, though PyTorch does not tag them so.
_ELEMENTWISE = frozenset({"aten::fill", "aten::zero", "aten::_to_copy", "aten::gelu", "aten::gelu_backward"})
_NUMBER_TYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}
# Dense, and checked as they are lowered. PyTorch's rule for the second has a GPU's limits on types and alignment.
_UNASKED = (torch.ops.aten.native_layer_norm.default, torch.ops.aten._grouped_mm.default)
_UNPREDICTABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass(frozen=True)
class Plan:
    launch: Launch
    blanks: tuple[Blank, ...]  # none if the results' sizes depend on data
    # If the kernel can write where the caller wants its results: for each such place and each operand, the distances
    # from the first to the second at which they overlap, and whether they may coincide.
    overlaps: tuple[tuple[int, int, range, bool], ...] | None
    only_blank: Blank | None = None  # for the usual call, which has one result and draws no random numbers
    is_on_device: bool = False  # with no operand on the CPU, where a write would not wait for a queued kernel


def is_weak(number: object) -> bool:
    """Whether a kernel can read it when it runs."""
    return type(number) in (float, bool) or (type(number) is int and -(2**63) <= number < 2**63)


def make_plan(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[Tensor]) -> Plan:
    """For the functional overload `op`. Its last results are wanted in `targets`."""
    named = [*zip((each.name for each in op._schema.arguments), args, strict=False), *kwargs.items()]
    device = device_of(op, named, targets)
    tensors = [each for _, argument in named for each in tree_leaves(argument) if isinstance(each, Tensor)]
    for each in [*tensors, *targets]:
        part_type(each.dtype)
    if torch.Tag.pointwise in op.tags:
        functools.reduce(torch._C._infer_size, (each.shape for each in tensors), torch.Size())  # for its error
    predicted = _predict(op, args, kwargs)
    count = max(len(predicted), len(op._schema.returns))
    wanted: list[Tensor | None] = [*[None] * (count - len(targets)), *targets]
    pairs = zip(wanted, predicted or [None] * count, strict=True)
    stored = [_storage_for(target, prediction) for target, prediction in pairs]

    geometry = {id(each): (tuple(each.shape), each.stride()) for each in tensors}
    is_merged = _is_elementwise(op, tensors, predicted)
    if is_merged:
        shape, order = tuple(predicted[0].shape), stored[0].order or tuple(range(predicted[0].ndim))
        ranked = [each for each in tensors if each.ndim]
        sizes, strides = merge_axes(shape, order, [broadcast_strides(*geometry[id(each)], shape) for each in ranked])
        geometry.update({id(each): (sizes, own) for each, own in zip(ranked, strides, strict=True)})
        stored = [Stored(stored[0].dtype)]
    arguments = tuple(
        (name if name in kwargs else None, _describe(op, name, argument, lambda each: geometry[id(each)]))
        for name, argument in named
        if name not in ("device", "pin_memory") and (name != "generator" or name not in kwargs)
    )
    is_in_place = bool(targets and tensors) and targets[0] is tensors[0]
    launch = Launch(*kernel_for(Request(op, arguments, tuple(stored), is_in_place)), device)
    for result, target in zip(launch.kernel.results, wanted, strict=False):
        if result and target is not None:
            check_cast(op, result.computed_as, target.dtype)
    if not launch.is_sized:
        return Plan(launch, (), None)

    forms = [(sizes or (), result.order, result.dtype) for result, sizes in launch.outputs]
    forms = [(shape, order, forms[0][2])] if is_merged else forms
    layouts = [(sizes, dense_strides(sizes, order), dtype) for sizes, order, dtype in forms]
    if len(layouts) == len(predicted):
        layouts = [_as_predicted(*layout, each) for layout, each in zip(layouts, predicted, strict=True)]
    blanks = tuple(blank(*layout, device) for layout in layouts)
    fits = len(targets) == len(layouts) and all(
        target.shape == sizes and _walk_alike(sizes, target.stride(), strides)
        for target, (sizes, strides, _) in zip(targets, layouts, strict=True)
    )
    in_step = is_merged or all(each.numel() == 1 for each in [*tensors, *targets])
    is_usual = len(blanks) == 1 and not launch.kernel.is_random
    overlaps = _overlaps(op, named, targets, in_step and len(targets) == 1, launch.kernel.overwrites)
    is_on_device = not any(each.is_cpu for each in tensors) and device != CPU
    return Plan(launch, blanks, overlaps if fits else None, blanks[0] if is_usual else None, is_on_device)


def device_of(op: OpOverload, named: Sequence[tuple[str, Any]], targets: Sequence[Tensor]) -> torch.device:
    """As on other devices, a CPU tensor may join in as a scalar, or as an index."""
    tensors = [(name, each) for name, item in named for each in tree_leaves(item) if isinstance(each, Tensor)]
    everything = [*(each for _, each in tensors), *targets]
    if not everything:
        return own_device(dict(named).get("device"))
    if all(each.is_cpu for each in everything):
        return CPU
    device, takes_indices = own_device(), "index" in op._schema.name
    bound = [each for name, each in tensors if not each.is_cpu or (each.ndim and (name, takes_indices) != _INDICES)]
    for each in [*bound, *targets]:
        if each.device != device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {device} and "
                f"{each.device}! (in {op})"
            )
    return device


_INDICES = "indices", True


def _predict(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The results without their data, if PyTorch can tell. This also makes its own checks of the arguments."""
    if op.namespace == "netkiln" or op in _UNASKED:
        return []
    if _UNPREDICTABLE & set(op.tags) and op is not torch.ops.aten.index.Tensor:
        return []
    options = {
        **kwargs,
        **{name: value for name, value in _ON_META.items() if name in _keywords(op) and name in kwargs},
    }
    meta_args, meta_options = tree_map_only(Tensor, _without_data, (list(args), options))
    meta_args = [None if isinstance(each, torch.Generator) else each for each in meta_args]
    if "device" in _keywords(op):
        meta_options["device"] = "meta"
    try:
        # Some of PyTorch's rules stumble over a bias that is None, or an input with no elements.
        with suppress(NotImplementedError, AttributeError, ZeroDivisionError):
            results = op(*meta_args, **meta_options)
            return list(results) if isinstance(results, list | tuple) else [results]
    except AssertionError as error:
        raise RuntimeError(f"{op}: {error}") from None
    except (IndexError, RuntimeError) as error:
        # About axes, the checks without data do not always raise the kind of error that the CPU's do.
        if isinstance(error, IndexError) or "zero-size dimension" in str(error):
            raise IndexOutOfRange(f"{op}: {error}") from None
        if "meta" not in str(error).lower():
            raise
    return []


_ON_META = {"generator": None, "pin_memory": False}


@functools.cache
def _keywords(op: OpOverload) -> frozenset[str]:
    return frozenset(each.name for each in op._schema.arguments if each.kwarg_only)


def _without_data(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _storage_for(target: Tensor | None, prediction: Any) -> Stored:
    """Dense in the target's order of axes, or else in the order that PyTorch would choose."""
    order = dense_order(tuple(prediction.shape), prediction.stride()) if isinstance(prediction, Tensor) else None
    if target is not None and (not isinstance(prediction, Tensor) or prediction.shape == target.shape):
        order = dense_order(tuple(target.shape), target.stride()) or order
    return Stored(None if target is None else target.dtype, None if order == tuple(sorted(order or ())) else order)


def _walk_alike(shape: Ints, first: Ints, second: Ints) -> bool:
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def _as_predicted(shape: Ints, strides: Ints, dtype: torch.dtype, like: Any) -> tuple[Ints, Ints, torch.dtype]:
    """The strides of axes of size 1 move nothing, but PyTorch reads a memory format from them."""
    is_alike = isinstance(like, Tensor) and like.shape == shape and _walk_alike(shape, strides, like.stride())
    return shape, like.stride() if is_alike else strides, dtype


def _is_elementwise(op: OpOverload, tensors: Sequence[Tensor], predicted: Sequence[Any]) -> bool:
    is_tagged = torch.Tag.pointwise in op.tags or op._schema.name in _ELEMENTWISE
    if not is_tagged or len(predicted) != 1 or not isinstance(predicted[0], Tensor) or not predicted[0].ndim:
        return False
    shape = predicted[0].shape
    sizes = [[each.shape[axis] for each in tensors if each.ndim >= -axis] for axis in range(-len(shape), 0)]
    spans_all = all(size in found and set(found) <= {1, size} for size, found in zip(shape, sizes, strict=True))
    return spans_all and all(each.ndim <= len(shape) for each in tensors)


def _describe(op: OpOverload, name: str, argument: Any, geometry: Callable[[Tensor], tuple[Ints, Ints]]) -> Any:
    if isinstance(argument, Tensor):
        is_filter = name == "weight" and "convolution" in op._schema.name
        return TensorArgument(argument.dtype, layout_of(*geometry(argument)), is_filter)
    if isinstance(argument, list | tuple):
        return [_describe(op, "" if name in weak_arguments(op) else name, each, geometry) for each in argument]
    if name in weak_arguments(op) and is_weak(argument):
        return NumberArgument(_NUMBER_TYPES[type(argument)])
    if isinstance(argument, torch.Generator):
        return None
    return SizeArgument(argument) if type(argument) is int and name in _size_arguments(op) else argument


@functools.cache
def _size_arguments(op: OpOverload) -> frozenset[str]:
    schema = op._schema
    declared = {each.name for each in schema.arguments if re.search(rf"SymInt\S* {each.name}\b", str(schema))}
    return frozenset(declared - _STRUCTURAL)


def _overlaps(
    op: OpOverload, named: Sequence[tuple[str, Any]], targets: Sequence[Tensor], in_step: bool, overwrites: bool
) -> tuple[tuple[int, int, range, bool], ...]:
    """With `in_step`, each element is written just after the operands' elements at its position are read."""
    operands = [
        each
        for name, argument in named
        for each in (argument if isinstance(argument, list | tuple) else [argument])
        if isinstance(each, Tensor) or (each is argument and name in weak_arguments(op) and is_weak(each))
    ]
    found = []
    for which, target in enumerate(targets):
        for position, each in enumerate(operands):
            if isinstance(each, Tensor):
                is_twin = each.shape == target.shape and each.element_size() == target.element_size()
                is_twin = is_twin and _walk_alike(tuple(each.shape), each.stride(), target.stride())
                before = span(each.shape, each.stride()) * each.element_size()
                found.append(
                    (
                        which,
                        position,
                        range(1 - before, target.nbytes),
                        is_twin and (in_step or (overwrites and not position)),
                    )
                )
    return tuple(found)
