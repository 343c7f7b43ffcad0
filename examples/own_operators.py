"""Two operators that netkiln lacks, defined from outside it: one as a decomposition, and one as a kernel.

python examples/own_operators.py  # writes smoother.onnx, and runs it
netkiln check smoother.onnx --operators examples/own_operators.py
"""

import numpy as np
import onnx

import netkiln as nk
from netkiln import extend, ops
from netkiln.lang import multiply_add


@extend.onnx_op(domain="com.example")
def Snake(x, *, alpha=1.0):
    """A decomposition. It fuses with its neighbours as any built-in operator does."""
    wave = ops.sin(alpha * x)
    return x + wave * wave / alpha


def moving_average_in_numpy(x, *, decay):
    y, average = np.empty_like(x), 0
    for step in range(x.shape[1]):
        y[:, step] = average = decay * average + (1 - decay) * x[:, step]
    return y


@extend.kernel(reference=moving_average_in_numpy, units=lambda x, decay: x.shape[0])
def moving_average(k, sequence, y, x, *, decay):
    """Over the steps of (sequences, steps, channels). Each step needs the last, so the vectors lie across channels."""
    _, steps, channels = x.shape
    lanes = k.target.lanes(x.dtype)
    with k.loop(channels, step=lanes) as first:
        inside = first + k.lane_numbers(lanes) < channels
        average = k.variable(k.constant(0, x.dtype, lanes))
        with k.loop(steps) as step:
            at = (sequence * steps + step) * channels + first
            average.value = multiply_add(average.value, decay, (x + at).load(lanes, inside) * (1 - decay))
            (y + at).store(average.value, inside)


@extend.onnx_op(domain="com.example")
def MovingAverage(x, *, decay=0.9):
    if x.rank != 3 or x.dtype not in (np.float32, np.float64):
        raise nk.Error(f"it takes float32 or float64 of rank 3, not {x.type}")
    return moving_average(x, decay=decay)


SMOOTHER = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
smoother (float[batch, steps, 20] x) => (float[batch, steps, 20] y) {
    waves = com.example.Snake<alpha = 2.0>(x)
    smooth = com.example.MovingAverage<decay = 0.75>(waves)
    y = Relu(smooth)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(SMOOTHER), "smoother.onnx")
    x = np.random.default_rng(0).standard_normal((2, 50, 20), np.float32)
    y = nk.compile("smoother.onnx").run({"x": x})["y"]
    expected = np.maximum(moving_average_in_numpy(x + np.sin(2 * x) ** 2 / 2, decay=0.75), 0)
    print(f"The largest difference from NumPy is {np.abs(y - expected).max():.1e}")
