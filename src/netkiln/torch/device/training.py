"""The operators behind `GradScaler`, `SyncBatchNorm` and the optimisers' `fused=True`, in terms of others."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from netkiln.frontends.aten.registry import overloads_of
from netkiln.torch.tensors import aten

Tensors = Sequence[Tensor]


def unscale(gradients: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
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


def gather_statistics(
    x: Tensor,
    means: Tensor,
    inverses: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    epsilon: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """Joins a row of statistics from each process. Its schema does not say that it updates the running ones."""
    sizes = torch.as_tensor(counts, dtype=means.dtype, device=means.device).expand(len(means))[:, None]
    total, counted = sizes.sum(), sizes > 0
    mean = torch.where(counted, means * sizes, 0).sum(0) / total
    variance = torch.where(counted, (inverses**-2 - epsilon + (means - mean) ** 2) * sizes, 0).sum(0) / total
    _follow(running_mean, running_variance, mean, variance * total / (total - 1), momentum)
    return mean, (variance + epsilon).rsqrt()


def update_statistics(
    x: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    count = x.numel() // x.shape[1]
    _follow(running_mean, running_variance, mean, variance * count / (count - 1), momentum)
    return mean, variance


def _follow(mean: Tensor | None, variance: Tensor | None, new_mean: Tensor, new_variance: Tensor, share: float) -> None:
    for running, latest in ((mean, new_mean), (variance, new_variance)):
        if running is not None:
            running.lerp_(latest.to(running.dtype), share)


def _directions(weights: Tensors, gradients: Tensors, decay: float, options: dict[str, Any]) -> Iterator[Tensor]:
    """What each weight should move against. After an overflow there is nothing, so the step is skipped."""
    scale, found_inf = options.get("grad_scale"), options.get("found_inf")
    if found_inf is not None and found_inf.item():
        return
    for weight, gradient in zip(weights, gradients, strict=True):
        if scale is not None:
            gradient.div_(scale.reshape(()))
        direction = -gradient if options["maximize"] else gradient
        yield direction.add(weight, alpha=decay) if decay else direction


def step_adam(decoupled: bool, weights: Tensors, gradients: Tensors, *state: Tensors, **options: Any) -> None:
    means, squares, peaks, steps = state
    rate, first, second, decay = (float(options[name]) for name in ("lr", "beta1", "beta2", "weight_decay"))
    for n, direction in enumerate(_directions(weights, gradients, 0 if decoupled else decay, options)):
        if decoupled:
            weights[n].mul_(1 - rate * decay)
        step, mean = steps[n].item(), means[n].lerp_(direction, 1 - first)
        square = squares[n].mul_(second).addcmul_(direction, direction, value=1 - second)
        square = torch.maximum(peaks[n], square, out=peaks[n]) if options["amsgrad"] else square
        deviation = square.sqrt().div_((1 - second**step) ** 0.5).add_(options["eps"])
        weights[n].addcdiv_(mean, deviation, value=-rate / (1 - first**step))


def step_sgd(weights: Tensors, gradients: Tensors, velocities: Tensors, **options: Any) -> None:
    for n, direction in enumerate(_directions(weights, gradients, options["weight_decay"], options)):
        if momentum := options["momentum"]:
            if options["is_first_step"]:
                velocities[n].copy_(direction)
            else:
                velocities[n].mul_(momentum).add_(direction, alpha=1 - options["dampening"])
            direction = direction.add(velocities[n], alpha=momentum) if options["nesterov"] else velocities[n]
        weights[n].add_(direction, alpha=-float(options["lr"]))


_STEPS = {"_fused_adam_": partial(step_adam, False), "_fused_adamw_": partial(step_adam, True), "_fused_sgd_": step_sgd}
KERNELS: dict[Any, Any] = {
    **{op: step for name, step in _STEPS.items() for op in overloads_of(f"aten::{name}")},
    aten._amp_foreach_non_finite_check_and_unscale_.default: unscale,
    aten._amp_update_scale_.default: update_scale,
    aten.batch_norm_gather_stats.default: gather_statistics,
    aten.batch_norm_gather_stats_with_counts.default: gather_statistics,
    aten.batch_norm_update_stats.default: update_statistics,
}
