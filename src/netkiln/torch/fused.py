"""The fused operators, for tensors on the CPU or the device. Importing this adds them as `torch.ops.netkiln`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from netkiln.frontends.aten.library import DIFFERENTIABLE, LIBRARY, NAMES
from netkiln.frontends.aten.operators import fused as _declarations  # noqa: F401
from netkiln.torch.device.operators import Operator
from netkiln.torch.memory import checked_address

__all__ = [
    "activation",
    "add_rms_norm",
    "attention",
    "attention_backward",
    "attention_statistics",
    "clipped_swiglu",
    "count_tokens",
    "deep_norm",
    "deep_norm_backward",
    "dequantize",
    "dropout_bits",
    "dynamic_quant",
    "feed_forward",
    "gated",
    "group_norm_swish",
    "grouped_matmul",
    "ifmr",
    "join_sequences",
    "merge_attention",
    "pack_int4",
    "pad_sequences",
    "permute_tokens",
    "quant_matmul",
    "quantize",
    "quantize_rows",
    "rms_norm",
    "rms_norm_backward",
    "rotary_embedding",
    "rotary_embedding_backward",
    "rotary_from_table",
    "route_tokens",
    "swiglu",
    "swiglu_backward",
    "top_k_top_p",
    "unpermute_tokens",
    "weight_quant_matmul",
    "write_slots_",
]

_own = torch.ops.netkiln
deep_norm, deep_norm_backward = _own.deep_norm, _own.deep_norm_backward
rms_norm, add_rms_norm, rms_norm_backward = _own.rms_norm, _own.add_rms_norm, _own.rms_norm_backward
rotary_embedding, rotary_embedding_backward = _own.rotary_embedding, _own.rotary_embedding_backward
rotary_from_table, group_norm_swish = _own.rotary_from_table, _own.group_norm_swish
swiglu, swiglu_backward, clipped_swiglu = _own.swiglu, _own.swiglu_backward, _own.clipped_swiglu
activation, gated = _own.activation, _own.gated
attention, attention_statistics, merge_attention = _own.attention, _own.attention_statistics, _own.merge_attention
pad_sequences, join_sequences, dropout_bits = _own.pad_sequences, _own.join_sequences, _own.dropout_bits
attention_backward, write_slots_ = _own.attention_backward, _own.write_slots_
quant_matmul, weight_quant_matmul = _own.quant_matmul, _own.weight_quant_matmul
grouped_matmul, feed_forward = _own.grouped_matmul, _own.feed_forward
quantize, dequantize, quantize_rows, pack_int4 = _own.quantize, _own.dequantize, _own.quantize_rows, _own.pack_int4
dynamic_quant, ifmr = _own.dynamic_quant, _own.ifmr
route_tokens, count_tokens, top_k_top_p = _own.route_tokens, _own.count_tokens, _own.top_k_top_p
permute_tokens, unpermute_tokens = _own.permute_tokens, _own.unpermute_tokens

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


def _differentiate_first_result(name: str) -> None:
    """Its gradients are one more operator, which takes the arguments again."""

    def prepare(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = [None if isinstance(each, Tensor) else each for each in inputs]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])

    def run(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [own if x is None else x for x, own in zip(ctx.saved_tensors, ctx.settings, strict=True)]
        found = iter(getattr(_own, f"_{name}_gradients")(gradient, ctx.needs_input_grad, *inputs))
        return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)

    torch.library.register_autograd(f"netkiln::{name}", run, setup_context=prepare, lib=LIBRARY)


def _add_rms_norm_backward(gradients: tuple[Tensor, ...], total: Tensor, gamma: Tensor, rstd: Tensor) -> Any:
    through_norm, of_gamma = rms_norm_backward(gradients[0], total, gamma, rstd)
    of_total = through_norm + gradients[2]
    return of_total, of_total, of_gamma


def _without_gradient(name: str) -> None:
    """Quantizing cuts the graph, as a cast to an integer does. Any other derivative is refused when it is asked for."""

    def prepare(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        if name in _CUT:
            ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else [output]))

    def refuse(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(f"netkiln lacks the derivative of the operator netkiln.{name}")

    torch.library.register_autograd(f"netkiln::{name}", refuse, setup_context=prepare, lib=LIBRARY)


_CUT = ("attention_statistics", "dynamic_quant", "ifmr", "quant_matmul", "quantize", "quantize_rows")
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
    elif _name in DIFFERENTIABLE:
        _differentiate_first_result(_name)
    else:
        _without_gradient(_name)
LIBRARY.impl("write_slots_", _cpu_kernel("write_slots_"), "CPU")
