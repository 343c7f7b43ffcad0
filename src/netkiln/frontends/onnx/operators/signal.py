"""Fourier transforms, window functions and the mel filter bank."""

import math
from collections.abc import Sequence

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.dtypes import FLOAT64
from netkiln.base.errors import ModelError
from netkiln.frontends.deferred import known_ints, known_size
from netkiln.frontends.onnx.registry import onnx_op
from netkiln.frontends.onnx.tensors import dtype_of
from netkiln.ir import Needs, Size, Value
from netkiln.ops import fourier
from netkiln.ops.core import normalize_axis
from netkiln.ops.dynamic import checked, read_sizes
from netkiln.ops.fourier import Complex
from netkiln.ops.indexing import windows


def _size(scalar: Value) -> Size:
    return read_sizes(ops.reshape(scalar, ()))[0]


def _as_complex(x: Value) -> Complex:
    parts = known_size(x.shape[-1], "whether the signal is complex") if x.rank > 1 else 0
    if parts not in (1, 2):
        raise ModelError(f"a signal's last axis must hold 1 or 2 parts, but it is {x.type}")
    wide = ops.cast(x, dtypes.arithmetic_dtype(x.dtype))
    return Complex(wide[..., 0], wide[..., 1] if parts == 2 else None)


@onnx_op(since=17)
def DFT_17(x: Value, dft_length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Value:
    signal, axis = _as_complex(x), normalize_axis(axis, x.rank)
    if axis == x.rank - 1:
        raise ModelError("the last axis holds the parts of a number, and cannot be transformed")
    signal = signal.map(lambda part: ops.move_axis(part, axis, -1))
    given = x.shape[axis]
    default_length = 2 * (given - 1) if inverse and onesided else given
    length = default_length if dft_length is None else _size(dft_length)
    message = "a transform needs at least {1} sample, not {0}"
    signal = signal.map(lambda part: checked(part, lambda needs: needs.at_least(length, 1, message)))
    if inverse and onesided:
        parts: Sequence[Value] = [fourier.inverse_real_transform(signal, length)]
    else:
        signal = signal.map(lambda part: fourier.with_length(part, length))
        bins = length // 2 + 1 if onesided else length
        parts = (fourier.inverse_transform(signal) if inverse else fourier.transform(signal, bins)).parts
    return ops.cast(ops.stack([ops.move_axis(part, -1, axis) for part in parts], -1), x.dtype)


@onnx_op(since=20)
def DFT_20(
    x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    chosen = -2 if axis is None else known_ints(ops.reshape(axis, ()), "the axis")[0]
    return DFT_17(x, dft_length, axis=chosen, inverse=inverse, onesided=onesided)


@onnx_op(since=17)
def STFT(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank == 2:  # PyTorch leaves out the last axis of a real signal
        signal = ops.expand_dims(signal, 2)
    if signal.rank != 3:
        raise ModelError(f"the signal must be (batch, samples, parts), not {signal.type}")
    samples, step = signal.shape[1], _size(frame_step)
    stated = None if frame_length is None else _size(frame_length)
    length = window.size if window is not None else samples if stated is None else stated

    def frames_fit(needs: Needs) -> None:
        needs.at_least(step, 1, "frame_step is {0}, but must be positive")
        needs.at_least(length, 1, "a frame has {0} samples, but needs some")
        needs.at_least(samples, length, "a signal of {0} samples is shorter than a frame of {1}")
        needs.equal(length, length if stated is None else stated, "the window has {0} samples, but a frame has {1}")

    whole = _as_complex(checked(signal, frames_fit))
    frames = whole.map(lambda part: windows(part, 1, (samples - length) // step + 1, length, step))
    if window is not None:
        frames = frames.map(lambda part: part * ops.cast(ops.reshape(window, [length]), part.dtype))
    spectra = fourier.transform(frames, length // 2 + 1 if onesided else length)
    return ops.cast(ops.stack(spectra.parts, -1), signal.dtype)


def _cosine_window(size: Value, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Value:
    count = _size(size)
    angle = ops.cast(ops.iota(count), FLOAT64) * (2 * math.pi) / (count if periodic else count - 1)
    total = coefficients[0] + ops.cos(angle) * coefficients[1]
    for multiple, coefficient in enumerate(coefficients[2:], 2):
        total = total + ops.cos(angle * multiple) * coefficient
    return ops.cast(total, dtype_of(output_datatype))


def _register_window(name: str, coefficients: Sequence[float]) -> None:
    @onnx_op(since=17, name=name)
    def convert(size: Value, *, output_datatype: int = 1, periodic: int = 1) -> Value:
        return _cosine_window(size, coefficients, periodic, output_datatype)


_register_window("BlackmanWindow", [0.42, -0.5, 0.08])
_register_window("HammingWindow", [25 / 46, -21 / 46])
_register_window("HannWindow", [0.5, -0.5])


@onnx_op(since=29)
def HammingWindow_29(
    size: Value, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Value:
    return _cosine_window(size, [alpha, -beta], periodic, output_datatype)


@onnx_op(since=17)
def MelWeightMatrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole frequency bins."""
    bands, length = _size(num_mel_bins), _size(dft_length)
    rate, lowest, highest = (
        ops.cast(ops.reshape(each, ()), FLOAT64) for each in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    # Mels are a logarithm of 700 + hertz, so equal steps in them are equal ratios of that.
    progress = ops.cast(ops.iota(bands + 2), FLOAT64) / (bands + 2)
    hertz = (lowest + 700) * ops.exp(ops.log((highest + 700) / (lowest + 700)) * progress) - 700
    corners = ops.floor(hertz * (length + 1) / rate)
    left, peak, right = (ops.narrow(corners, 0, start, bands) for start in range(3))
    bins = ops.cast(ops.expand_dims(ops.iota(length // 2 + 1), 1), FLOAT64)
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return ops.cast(ops.where(ops.equal(bins, peak), 1, ops.relu(slopes)), dtype_of(output_datatype))
