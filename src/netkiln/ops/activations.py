"""The activation functions beside those in `nn`."""

from collections.abc import Callable

from netkiln.base.errors import ModelError
from netkiln.ir import Value
from netkiln.ops.elementwise import absolute, clip, exp, log, tanh, where
from netkiln.ops.nn import gelu, gelu_tanh, relu, sigmoid, widening


@widening
def leaky_relu(x: Value, slope: Value | float) -> Value:
    return where(x < 0, x * slope, x)


@widening
def elu(x: Value, alpha: float, input_scale: float = 1.0) -> Value:
    scaled = x * input_scale
    # exp(scaled) - 1 without its cancellation near 0, from functions that have vector forms.
    return where(x < 0, tanh(scaled * 0.5) * (exp(scaled) + 1) * alpha, x)


@widening
def hard_sigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return clip(x * slope + offset, 0, 1)


@widening
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


@widening
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@widening
def softplus(x: Value) -> Value:
    small = exp(-absolute(x))
    # log(1 + small), corrected for what the sum rounds away.
    rounded = small + 1
    return relu(x) + (log(rounded) + (small - (rounded - 1)) / rounded)


@widening
def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


@widening
def quick_gelu(x: Value) -> Value:
    return x * sigmoid(x * 1.702)


_BY_NAME = {each.__name__: each for each in (mish, quick_gelu, relu, sigmoid, silu)}
_BY_NAME |= {"gelu": gelu, "gelu_tanh": gelu_tanh, "identity": lambda x: x}


def activation_named(name: str) -> Callable[[Value], Value]:
    if name not in _BY_NAME:
        raise ModelError(f"the activation is one of {', '.join(sorted(_BY_NAME))}, not {name!r}")
    return _BY_NAME[name]
