"""Between complex numbers and their parts."""

from netkiln import ops
from netkiln.frontends.aten.arguments import floats_only, require, same_type
from netkiln.frontends.aten.complex_numbers import from_pairs, to_pairs
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops.dynamic import with_shape
from netkiln.ops.fourier import Complex

aten_op("view_as_real", "view_as_real_copy")(to_pairs)


@aten_op("view_as_complex", "view_as_complex_copy")
def view_as_complex(x: Value) -> Complex:
    require(x.rank, "Input tensor must have one or more dimensions")
    return from_pairs(with_shape(x, (*x.shape[:-1], 2), "the tensor"))


@aten_op("complex")
def from_parts(real: Value, imaginary: Value) -> Complex:
    floats_only(real)
    same_type(real, imaginary)
    shape = (real + imaginary).shape
    return Complex(ops.broadcast_to(real, shape), ops.broadcast_to(imaginary, shape))


@aten_op("polar")
def polar(size: Value, angle: Value) -> Complex:
    same_type(size, angle)
    return from_parts(size * ops.cos(angle), size * ops.sin(angle))
