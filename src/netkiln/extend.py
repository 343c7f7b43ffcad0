"""A user's own operators. `docs/adding-an-operator.md` shows their use."""

from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import DTypeLike

from netkiln.base.dtypes import as_dtype
from netkiln.frontends.onnx import registry
from netkiln.frontends.onnx.registry import Convert
from netkiln.frontends.onnx.structure import standard_domain
from netkiln.ir import Needs, Size, TensorType, Value
from netkiln.ops.core import SizeLike, as_shape
from netkiln.ops.custom import CustomOp

__all__ = ["kernel", "onnx_op"]


def onnx_op(*, domain: str, name: str | None = None, since: int = 1) -> Callable[[Convert], Convert]:
    """Makes a function of values the meaning of the ONNX operator of its name, from version `since` of `domain`.

    Positional parameters are the node's inputs, and keyword-only ones its attributes. It returns a value, or a tuple
    of them. A later definition replaces an earlier one, and any comes before netkiln's own.
    """

    def register(function: Convert) -> Convert:
        key = standard_domain(domain), name or function.__name__
        registry.add_version(registry.USERS_CONVERTERS[key], registry.Converter(since, function))
        return function

    return register


def kernel(
    *,
    reference: Callable[..., Any],
    result: Callable[..., tuple[Iterable[SizeLike], DTypeLike]] = lambda x, *inputs, **attrs: (x.shape, x.dtype),
    units: Callable[..., Size] = lambda *inputs, **attrs: 1,
) -> Callable[[Callable[..., None]], Callable[..., Value]]:
    """Makes an operator of `write(k, unit, result, *inputs, **attributes)`, which emits the code for one unit of work.

    `reference` computes the same from NumPy arrays. `result` gives the result's shape and dtype, by default the first
    input's, and `units` how many parts of the work may run at once. Those two take the inputs' types, which have
    `shape` and `dtype`. All three take the attributes as keywords.
    """

    def rule(needs: Needs, /, *inputs: TensorType, **attrs: Any) -> TensorType:
        shape, dtype = result(*inputs, **attrs)
        return TensorType(as_dtype(dtype), as_shape(shape))

    return lambda write: CustomOp(write.__name__, rule, reference, write=write, units=units)
