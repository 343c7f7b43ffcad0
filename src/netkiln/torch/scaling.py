"""The two operators behind `torch.amp.GradScaler`, in terms of others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from netkiln.torch.tensors import aten


def unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.reshape(()))


def update_scale(
    scale: Tensor, good_steps: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    if found_inf.item():
        good_steps.zero_()
        return scale.mul_(backoff)
    if good_steps.add_(1).item() == interval:
        good_steps.zero_()
        grown = scale * growth
        scale.copy_(torch.where(grown.isfinite(), grown, scale))
    return scale


KERNELS: dict[Any, Any] = {
    aten._amp_foreach_non_finite_check_and_unscale_.default: unscale,
    aten._amp_update_scale_.default: update_scale,
}
