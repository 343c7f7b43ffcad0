"""Tells the patches on which Winograd's convolution is accurate.

Its rounding error is the same for all of a patch's results, and follows the largest input of the whole patch. So a
huge value, an infinity or a NaN would reach results whose windows do not hold it, and a window of zeros would not
give zero. Such patches are convolved directly.
"""

from functools import reduce

from netkiln.base.dtypes import FLOAT32, INT32, INT64
from netkiln.kernels.conv.cook_toom import Transform
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, greater_of, lesser_of

# With inputs and weights below these, no transformed value or sum overflows.
LARGEST_WEIGHT = 1e12
_LARGEST_INPUT = 1e18

_WIDEST_RANGE = 32.0  # from a patch's largest input to the largest of any one window

_ALL_BUT_SIGN = 2**31 - 1


def magnitude(x: Expr) -> Expr:
    """The bits of `abs(x)`. As integers they keep their order, and put NaN above everything."""
    return x.bits_as(INT32) & _ALL_BUT_SIGN


def narrow_range_function(module: Module, transforms: tuple[Transform, Transform]) -> Function:
    """`is_narrow(magnitudes, height, width)`, for a patch with that many results.

    Each pixel has a vector of magnitudes: the largest among the channels that fall in each lane.
    """
    (down, across), lanes = transforms, module.target.lanes()

    def write(k: Kernel, magnitudes: Pointer, height: Expr, width: Expr) -> None:
        peak = k.variable(k.constant(0, INT32, lanes))
        least = k.variable(k.constant(_ALL_BUT_SIGN, INT32, lanes))  # of the windows' peaks

        def pixel(y: Expr | int, x: Expr | int) -> Expr:
            return (magnitudes + (y * across.points + x) * lanes).load(lanes)

        with k.loop(down.outputs) as y:
            columns = [reduce(greater_of, [pixel(y + n, x) for n in range(down.taps)]) for x in range(across.points)]
            peak.value = reduce(greater_of, columns, peak.value)
            for x in range(across.outputs):
                with k.when((y < height) & (width > x)):
                    least.value = lesser_of(least.value, reduce(greater_of, columns[x : x + across.taps]))
        # Every window reaches the best lane's least peak.
        largest, reached = (each.value.fold_lanes(greater_of).bits_as(FLOAT32) for each in (peak, least))
        k.leave(((largest <= reached * _WIDEST_RANGE) & (largest < _LARGEST_INPUT)).to(INT32))

    return module.function("has_narrow_range", [PointerTo(INT32), INT64, INT64], write, returns=INT32, key=transforms)
