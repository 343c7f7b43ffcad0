"""One step of an optimiser. After the rate and the step's number come the tensors, their gradients, and their state."""

from collections.abc import Callable, Sequence

from netkiln import ops
from netkiln.base.errors import ModelError
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.ir import Value

_TRAINING = "ai.onnx.preview.training"

Values = tuple[Value, ...]


def _each(update: Callable[..., Values], inputs: Sequence[Value], kinds: int) -> Values:
    count, spare = divmod(len(inputs), kinds)
    if spare or not count:
        raise ModelError(f"it takes {kinds} inputs for each tensor, not {len(inputs)} in all")
    results = [update(*inputs[first::count]) for first in range(count)]
    return tuple(value for kind in zip(*results, strict=True) for value in kind)


@onnx_op(domain=_TRAINING)
def Adagrad(
    rate: Value,
    step: Value,
    *inputs: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Values:
    def update(x: Value, gradient: Value, squares: Value) -> Values:
        gradient += norm_coefficient * x
        squares += gradient * gradient
        decayed = ops.cast(rate, x.dtype) / (1 + ops.cast(step, x.dtype) * decay_factor)
        return x - decayed * gradient / (ops.sqrt(squares) + epsilon), squares

    return _each(update, inputs, 3)


@onnx_op(domain=_TRAINING)
def Adam(
    rate: Value,
    step: Value,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Values:
    def update(x: Value, gradient: Value, mean: Value, squares: Value) -> Values:
        gradient, steps = gradient + norm_coefficient * x, ops.cast(step, x.dtype)
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        unbiasing = ops.where(step > 0, ops.sqrt(1 - beta**steps) / (1 - alpha**steps), 1)
        moved = x - ops.cast(rate, x.dtype) * unbiasing * mean / (ops.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _each(update, inputs, 4)


@onnx_op(domain=_TRAINING)
def Momentum(
    rate: Value, step: Value, *inputs: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Values:
    def update(x: Value, gradient: Value, velocity: Value) -> Values:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + ops.where(step > 0, beta * gradient, gradient)
        direction = {"standard": velocity, "nesterov": gradient + alpha * velocity}[mode]
        return x - ops.cast(rate, x.dtype) * direction, velocity

    return _each(update, inputs, 3)
