"""`torch.autocast` on the device. Operators take the types that PyTorch documents for CUDA."""

from collections.abc import Callable, Iterator
from functools import partial
from threading import local
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from netkiln.frontends.aten.registry import overloads_of

_NARROW = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul
    mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity cumprod cumsum dist erfinv exp expm1 frobenius_norm group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2
    log_softmax logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm
    nll_loss nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow prod reciprocal renorm rms_norm rsqrt sinh
    smooth_l1_loss soft_margin_loss softmax softplus sum tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"

_OWN_KEY = DispatchKeySet(DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


class _Casts(local):
    """A parameter is cast once in a region, as PyTorch does for its own devices."""

    def __init__(self) -> None:
        self.of_parameters: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}


_casts = _Casts()


def clearing_casts(clear: Callable[[], None]) -> Callable[[], None]:
    def clear_autocast_cache() -> None:
        _casts.of_parameters.clear()
        clear()

    return clear_autocast_cache


def _is_cast(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 and not x.is_cpu


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list | tuple):
        return [_cast(each, dtype) for each in x]
    if not _is_cast(x) or x.dtype == dtype:
        return x
    if type(x) is not torch.nn.Parameter or x.is_inference() or not torch.is_autocast_cache_enabled():
        return x.to(dtype)
    key = id(x), dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    if key not in _casts.of_parameters:
        _casts.of_parameters[key] = x, x.to(dtype)
    return _casts.of_parameters[key][1]


def _widest(narrow: torch.dtype, args: Any) -> torch.dtype:
    return torch.float32 if any(_is_cast(each) and each.dtype != narrow for each in args) else narrow


def _run(op: OpOverload, choose: Callable[[torch.dtype, Any], torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_OWN_KEY):
        if not any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):  # the caller's choice stands
            args = _cast(args, choose(torch.get_autocast_dtype(torch._C._get_privateuse1_backend_name()), args))
        return op(*args, **kwargs)


def kernels() -> Iterator[tuple[OpOverload, Callable[..., Any]]]:
    policies = {_NARROW: lambda narrow, args: narrow, _FLOAT32: lambda narrow, args: torch.float32, _WIDEST: _widest}
    for names, choose in policies.items():
        for op in (op for name in names.split() for op in overloads_of(f"aten::{name}")):
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCUDA"):
                yield op, partial(_run, op, choose)
