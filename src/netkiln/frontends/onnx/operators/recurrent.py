"""RNN, GRU and LSTM. They differ only in their cell, which `_run` applies along the sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from netkiln import ops
from netkiln.base import dtypes
from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.frontends.onnx.operators.choices import one_of
from netkiln.frontends.onnx.registry import onnx_op, with_attributes_of
from netkiln.ir import Shape, Value
from netkiln.ops.activations import elu, hard_sigmoid, leaky_relu, softplus
from netkiln.ops.dynamic import with_shape
from netkiln.ops.recurrent import Activation, GruGates, LstmGates, Step, gru_cell, lstm_cell, scan, split_gates

# Multiplies by one direction's matrix. It also gets the matrix's name, "W" or "R", and the direction's number.
Multiply: TypeAlias = Callable[[Value, Value, str, int], Value]
_Inputs: TypeAlias = tuple[Value, Value, Value, Value | None, Value | None]  # X, W, R, B and sequence_lens

# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "elu": (elu, (1.0,)),
    "softsign": (lambda x: x / (1 + ops.absolute(x)), ()),
    "softplus": (softplus, ()),
}


def named_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Only the functions that take an alpha or a beta use one up."""
    unused = iter(alphas), iter(betas)

    def bind(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation '{name}' is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(given, default) for given, default in zip(unused, defaults, strict=False)]
        return lambda x: function(x, *parameters)

    return [bind(name) for name in names]


@dataclass(frozen=True, kw_only=True)
class _Options:
    """The attributes that the three operators share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] | None = None
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0


def _multiply_floats(x: Value, matrix: Value, name: str, direction: int) -> Value:
    return x @ ops.cast(matrix, x.dtype)


class _Direction(NamedTuple):
    """The parameters of one direction. `recurrences` is the input R, for all directions."""

    number: int
    recurrences: Value
    input_bias: Value
    recurrent_bias: Value
    activations: Sequence[Activation]
    clip: float | None
    multiply: Multiply

    def project(self, hidden: Value, gates: range | None = None) -> Value:
        """What `hidden` adds to some of the gates, or all."""
        matrix, size = self.recurrences[self.number], self.recurrences.shape[2]
        rows = matrix if gates is None else ops.narrow(matrix, 0, gates.start * size, len(gates) * size)
        return self.multiply(hidden, ops.transpose(rows, [1, 0]), "R", self.number)

    def clipped(self, number: int) -> Activation:
        activation, limit = self.activations[number], self.clip
        return activation if limit is None else lambda x: activation(ops.clip(x, -limit, limit))


class _Cell(NamedTuple):
    bias: Value  # added to the projected input
    step: Step


def _shaped(value: Value | None, shape: Shape, name: str, dtype: dtypes.DType) -> Value:
    """An input of the right shape in the type of the arithmetic, or zeros if it is left out."""
    return ops.full(shape, 0, dtype) if value is None else ops.cast(with_shape(value, shape, name), dtype)


def _run(
    make_cell: Callable[[_Direction], _Cell],
    gates: int,
    default_activations: Sequence[str],
    inputs: _Inputs,
    initial_states: Sequence[Value | None],
    options: _Options,
    multiply: Multiply = _multiply_floats,
) -> tuple[Value, ...]:
    x, weights, recurrence, bias, lengths = inputs
    if x.rank != 3 or recurrence.rank != 3:
        raise ModelError(f"X and R must have rank 3, not {x.type} and {recurrence.type}")
    direction = one_of("direction", options.direction, ("forward", "reverse", "bidirectional"))
    batch_first = one_of("layout", options.layout, (0, 1))
    count, hidden = 2 if direction == "bidirectional" else 1, options.hidden_size or recurrence.shape[2]
    names = options.activations or [*default_activations] * count
    if len(names) not in (count * len(default_activations), 2 * len(default_activations)):
        raise ModelError(f"it takes {count * len(default_activations)} activations, not {len(names)}")
    activations = named_activations(names, options.activation_alpha, options.activation_beta)

    dtype = dtypes.arithmetic_dtype(x.dtype)
    sequence = ops.cast(ops.move_axis(x, 1, 0) if batch_first else x, dtype)
    _, batch, features = sequence.shape
    weights = with_shape(weights, (count, gates * hidden, weights.shape[-1] if weights.rank else features), "W")
    recurrence = with_shape(recurrence, (count, gates * hidden, hidden), "R")
    bias = _shaped(bias, (count, 2 * gates * hidden), "B", dtype)
    state_shape = (batch, count, hidden) if batch_first else (count, batch, hidden)
    initial = [_shaped(state, state_shape, "an initial state", dtype) for state in initial_states]
    if lengths is not None:
        lengths = ops.expand_dims(_shaped(lengths, (batch,), "sequence_lens", dtypes.INT64), 1)

    outputs, finals = [], []
    for number in range(count):
        own_activations = activations[number * len(default_activations) :]
        input_bias, recurrent_bias = split_gates(bias[number], 2)
        own = _Direction(number, recurrence, input_bias, recurrent_bias, own_activations, options.clip, multiply)
        cell = make_cell(own)
        projected = multiply(sequence, ops.transpose(weights[number], [1, 0]), "W", number) + cell.bias
        states = [state[:, number] if batch_first else state[number] for state in initial]
        reverse = number == 1 or direction == "reverse"
        output, final = scan(cell.step, projected, states, lengths=lengths, reverse=reverse)
        outputs.append(output)
        finals.append(final)
    y = ops.move_axis(ops.stack(outputs, 1), 2, 0) if batch_first else ops.stack(outputs, 1)
    last_states = [ops.stack(parts, batch_first) for parts in zip(*finals, strict=True)]
    return tuple(ops.cast(result, x.dtype) for result in (y, *last_states))


@onnx_op(since=7)
@with_attributes_of(_Options)
def RNN(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    def make_cell(own: _Direction) -> _Cell:
        def step(projected: Value, hidden: Value) -> list[Value]:
            return [own.clipped(0)(projected + own.project(hidden))]

        return _Cell(own.input_bias + own.recurrent_bias, step)

    return _run(make_cell, 1, ["Tanh"], (x, w, r, b, sequence_lens), [initial_h], _Options(**attributes))


@onnx_op(since=7)
@with_attributes_of(_Options)
def GRU(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def make_cell(own: _Direction) -> _Cell:
        def step(projected: Value, hidden: Value) -> list[Value]:
            update, reset, candidate = split_gates(projected, 3)
            from_input, project = GruGates(reset, update, candidate), None
            if linear_before_reset:
                update, reset, candidate = split_gates(own.project(hidden) + own.recurrent_bias, 3)
            else:
                update, reset = split_gates(own.project(hidden, range(2)), 2)
                candidate, project = hidden, partial(own.project, gates=range(2, 3))
            from_hidden, activations = GruGates(reset, update, candidate), (own.clipped(0), own.clipped(1))
            return [gru_cell(from_input, from_hidden, hidden, activations, project_after_reset=project)[0]]

        return _Cell(own.input_bias if linear_before_reset else own.input_bias + own.recurrent_bias, step)

    return _run(make_cell, 3, ["Sigmoid", "Tanh"], (x, w, r, b, sequence_lens), [initial_h], _Options(**attributes))


@with_attributes_of(_Options)
def run_lstm(
    inputs: _Inputs,
    states: Sequence[Value | None],
    p: Value | None,
    multiply: Multiply = _multiply_floats,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    def make_cell(own: _Direction) -> _Cell:
        shape = (own.recurrences.shape[0], 3 * own.recurrences.shape[2])
        peepholes: list[Value | None] = [None] * 3
        if p is not None:
            of_input, of_output, of_forget = split_gates(_shaped(p, shape, "P", own.input_bias.dtype)[own.number], 3)
            peepholes = [of_input, of_forget, of_output]
        activations = own.clipped(0), own.clipped(1), own.activations[2]

        def step(projected: Value, hidden: Value, cell: Value) -> Sequence[Value]:
            to_input, to_output, to_forget, to_cell = split_gates(projected + own.project(hidden), 4)
            sums = LstmGates(to_input, to_forget, to_cell, to_output)
            return lstm_cell(sums, cell, activations, peepholes=peepholes, coupled=bool(input_forget))[:2]

        return _Cell(own.input_bias + own.recurrent_bias, step)

    return _run(make_cell, 4, ["Sigmoid", "Tanh", "Tanh"], inputs, states, _Options(**attributes), multiply)


@onnx_op(since=7)
@with_attributes_of(run_lstm)
def LSTM(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    return run_lstm((x, w, r, b, sequence_lens), [initial_h, initial_c], p, **attributes)
