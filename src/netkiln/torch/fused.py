"""The fused operators, for tensors on the CPU or the device. Importing this adds them as `torch.ops.netkiln`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from netkiln.frontends.aten.library import LIBRARY, NAMES
from netkiln.torch.device.operators import Operator
from netkiln.torch.memory import checked_address

__all__ = [
    "add_rms_norm",
    "deep_norm",
    "deep_norm_backward",
    "dynamic_quant",
    "ifmr",
    "quant_matmul",
    "rms_norm",
    "rms_norm_backward",
    "rotary_embedding",
    "rotary_embedding_backward",
    "swiglu",
    "swiglu_backward",
]

_own = torch.ops.netkiln
deep_norm, deep_norm_backward = _own.deep_norm, _own.deep_norm_backward
rms_norm, add_rms_norm, rms_norm_backward = _own.rms_norm, _own.add_rms_norm, _own.rms_norm_backward
rotary_embedding, rotary_embedding_backward = _own.rotary_embedding, _own.rotary_embedding_backward
swiglu, swiglu_backward = _own.swiglu, _own.swiglu_backward
dynamic_quant, quant_matmul, ifmr = _own.dynamic_quant, _own.quant_matmul, _own.ifmr

Saved = tuple[
    tuple[Tensor, ...], tuple[Any, ...], tuple[Tensor, ...]
]  # tensors, settings, and results with no gradient


def _cpu_kernel(name: str) -> Callable[..., Any]:
    call = Operator(getattr(_own, name).default).call

    def run(*args: Any, **kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, Tensor):
                checked_address(each)  # its storage may have been freed under it
        return call(*args, **kwargs)

    return run


def _differentiate(name: str, save: Callable[..., Saved], backward: Callable[..., tuple[Tensor, ...]]) -> None:
    """`save` takes the results, then the arguments. `backward` takes the results' gradients, then what was saved."""

    def prepare(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, ctx.settings, statistics = save(output, *inputs)
        ctx.save_for_backward(*tensors, *statistics)
        ctx.mark_non_differentiable(*statistics)

    def run(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = backward(gradients, *ctx.saved_tensors, *ctx.settings)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    torch.library.register_autograd(f"netkiln::{name}", run, setup_context=prepare, lib=LIBRARY)


def _add_rms_norm_backward(gradients: tuple[Tensor, ...], total: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    through_norm, of_gamma = rms_norm_backward(gradients[0], total, gamma, rstd)
    of_total = through_norm + gradients[2]
    return of_total, of_total, of_gamma


def _without_gradient(name: str) -> None:
    """Quantizing cuts the graph, as a cast to an integer does. A second derivative is refused when it is asked for."""

    def prepare(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        if not name.endswith("_backward"):
            ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else [output]))

    def refuse(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(f"netkiln lacks the derivative of the operator netkiln.{name}")

    torch.library.register_autograd(f"netkiln::{name}", refuse, setup_context=prepare, lib=LIBRARY)


_GRADIENTS: dict[str, tuple[Callable[..., Saved], Callable[..., Any]]] = {
    "deep_norm": (
        lambda results, x, gx, beta, gamma, alpha, epsilon: ((x, gx, gamma), (alpha,), results[1:]),
        lambda gradients, *saved: deep_norm_backward(gradients[0], *saved),
    ),
    "rms_norm": (
        lambda results, x, gamma, epsilon: ((x, gamma), (), results[1:]),
        lambda gradients, *saved: rms_norm_backward(gradients[0], *saved),
    ),
    "add_rms_norm": (
        lambda results, x1, x2, gamma, epsilon: ((results[2], gamma), (), results[1:2]),
        _add_rms_norm_backward,
    ),
    "rotary_embedding": (
        lambda result, x, cos, sin, interleaved: ((x, cos, sin), (interleaved,), ()),
        lambda gradients, *saved: rotary_embedding_backward(gradients[0], *saved),
    ),
    "swiglu": (
        lambda result, x, dim: ((x,), (dim,), ()),
        lambda gradients, *saved: (swiglu_backward(gradients[0], *saved),),
    ),
}

for _name in NAMES:
    LIBRARY.impl(_name, _cpu_kernel(_name), "CPU")  # the device finds them in the table, like any other
    if _name in _GRADIENTS:
        _differentiate(_name, *_GRADIENTS[_name])
    else:
        _without_gradient(_name)
