"""Puts the device's kernels in PyTorch's dispatcher."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.library import Library, fallthrough_kernel

from netkiln.frontends.aten.decompositions import decompositions
from netkiln.frontends.aten.errors import Missing
from netkiln.frontends.aten.registry import functional_of, overloads_of, supported
from netkiln.torch import tensors
from netkiln.torch.device import autocast, copies, shortcuts, training
from netkiln.torch.device.fallback import run_on_cpu
from netkiln.torch.device.operators import Operator, is_available
from netkiln.torch.tensors import aten

_KEY = "PrivateUse1"
# In a graph these are values like any other. On a device they are about memory, and PyTorch builds them from ours.
_ABOUT_MEMORY = ("empty", "new_empty", "copy", "clone", "as_strided", "_unsafe_view", "unsafe_", "lift", "resize")
# PyTorch resolves a lazy conjugation before any operator but these, and a lazy negation before all but the last.
_TAKING_LAZY = ("_conj_physical", "addmm", "baddbmm", "bmm", "dot", "mm", "vdot", "linalg_solve_triangular")

falls_back = False


@functools.cache
def _library(namespace: str) -> Library:
    """Kernels stay registered for as long as their library lives."""
    return Library(namespace, "IMPL")


@functools.cache
def _runner(op: OpOverload) -> Callable[..., Any]:
    return Operator(op).call


def _run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _runner(op)(*args, **kwargs)
    except Missing as error:
        if not falls_back:
            raise
        return run_on_cpu(op, args, kwargs, error)


def _kernel(op: OpOverload) -> Callable[..., Any]:
    """As `_run`, but with no look-up for each call."""
    runner = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal runner
        if falls_back:
            return _run(op, *args, **kwargs)
        runner = runner or _runner(op)
        return runner(*args, **kwargs) if kwargs else runner(*args)

    return run


def _is_spelling(op: OpOverload) -> bool:
    """Whether PyTorch defines it only in terms of others."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _computes(op: OpOverload) -> bool:
    """Whether the device should take `op` whole, and not leave it to PyTorch's definition in terms of others."""
    schema = op._schema
    is_view = any(each.alias_info for each in schema.returns)
    takes_tensor = any("Tensor" in str(each.type) for each in schema.arguments)
    moves = takes_tensor and any(each.name == "device" for each in schema.arguments)  # such as `zeros_like`
    is_about_memory = op._opname.startswith(_ABOUT_MEMORY) and op._opname != "copysign"
    return bool(schema.returns) and not (is_view or moves or _is_spelling(op) or is_about_memory)


def _computed() -> Iterator[OpOverload]:
    functionals = {op for op in (*supported(), *decompositions()) if _computes(op) and op.namespace != "netkiln"}
    yield from functionals
    for name in {op._schema.name.removesuffix("_functional") for op in functionals}:
        for op in overloads_of(name) + overloads_of(f"{name}_"):
            writes_list = any(each.is_out and "List" in str(each.type) for each in op._schema.arguments)
            if op._schema.is_mutable and not writes_list and not _is_spelling(op) and functional_of(op) in functionals:
                yield op


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, trains: bool, *rest: float) -> Any:
    """Its schema does not say that it updates the statistics."""
    updates = trains and mean is not None and variance is not None
    op = aten._native_batch_norm_legit.default if updates else aten.native_batch_norm.default
    return _run(op, x, weight, bias, mean, variance, trains, *rest)


def _tensor_split(x: Tensor, places: Tensor, dim: int = 0) -> Any:
    """PyTorch's definition reads `places` itself, and so wants them on the CPU."""
    return aten.tensor_split.tensor_indices_or_sections.decompose(x, places.cpu(), dim)


def _ctc_loss(op: OpOverload, first: int, *args: Any) -> Any:
    """Lengths that came as numbers would be constants of the kernel, which would compile for each batch."""
    lengths = [torch.tensor(each, dtype=torch.int64, device=args[0].device) for each in args[first : first + 2]]
    return _run(op, *args[:first], *lengths, *args[first + 2 :])


def _resolving(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    functional: Any = functional_of(op)
    takes_negations = op._opname == _TAKING_LAZY[-1]

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (args[0].is_complex() or takes_negations):
            return kernel(*args, **kwargs)
        out, operands = kwargs.pop("out", None), [each.resolve_conj().resolve_neg() for each in args]
        result = _run(functional, *operands, **kwargs)
        if out is not None:
            return out.resize_(result.shape).copy_(result)
        return args[0].copy_(result) if op._schema.is_mutable else result

    return run


def install() -> None:
    kernels = {op: _kernel(op) for op in _computed() if is_available(op)}
    kernels |= tensors.KERNELS | training.KERNELS | shortcuts.KERNELS
    kernels[aten._copy_from.default] = copies.copy_from
    kernels[aten._to_copy.default] = copies.to_copy
    kernels[aten.native_batch_norm.default] = _batch_norm
    kernels[aten._ctc_loss.default] = functools.partial(_ctc_loss, aten._ctc_loss.Tensor, 2)
    kernels[aten._ctc_loss_backward.default] = functools.partial(_ctc_loss, aten._ctc_loss_backward.Tensor, 3)
    for op, kernel in kernels.items():
        if op._opname.removesuffix("_") in _TAKING_LAZY:
            kernel = _resolving(op, kernel)
        _library(op.namespace).impl(op, kernel, _KEY)
    # The device reads any memory equally well, so loaders that pin theirs need only a copy.
    _library("aten").impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")
    for key in (_KEY, f"Autograd{_KEY}"):
        _library("aten").impl("tensor_split.tensor_indices_or_sections", _tensor_split, key)
        for op, kernel in shortcuts.WHOLE_LAYERS.items():
            _library("aten").impl(op, kernel, key, with_keyset=True)
    for op, kernel in autocast.kernels():
        _library("aten").impl(op, kernel, f"Autocast{_KEY}")
    for key in ("Conjugate", "Negative"):  # their own fallbacks copy, and would never end
        _library("aten").impl("_copy_from", fallthrough_kernel, key)
    _library("_").fallback(_run, _KEY)
    _library("_").fallback(fallthrough_kernel, f"Autocast{_KEY}")
