"""Recurrent layers. An exported one is a loop; on a device PyTorch steps through the cells, which have gradients."""

from collections.abc import Callable, Sequence
from functools import partial

from netkiln import ops
from netkiln.frontends.aten.layers import linear
from netkiln.frontends.aten.operators.activations import sigmoid_backward, tanh_backward
from netkiln.frontends.aten.operators.softmax import dropout as drop_out
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value
from netkiln.ops import recurrent
from netkiln.ops.recurrent import GruGates, LstmGates, split_gates


def _biased(gates: Value, bias: Value | None) -> Value:
    return gates if bias is None else gates + bias


def _summed(gradient: Value, has_bias: bool) -> Value | None:
    return ops.reduce_sum(gradient, 0, keepdims=False) if has_bias else None


@aten_op("_thnn_fused_lstm_cell")
def lstm_cell(
    from_input: Value,
    from_hidden: Value,
    cell: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
) -> list[Value]:
    """The last result is for the gradient."""
    sums = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    hidden, cell, gates = recurrent.lstm_cell(LstmGates(*split_gates(sums, 4)), cell)
    return [hidden, cell, ops.concat(gates, 1)]


@aten_op("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    of_hidden: Value | None, of_cell: Value | None, cell: Value, next_cell: Value, saved: Value, has_bias: bool
) -> list[Value | None]:
    gates, activated = LstmGates(*split_gates(saved, 4)), ops.tanh(next_cell)
    of_hidden = ops.full(next_cell.shape, 0, next_cell.dtype) if of_hidden is None else of_hidden
    of_cell = _biased(tanh_backward(of_hidden * gates.output, activated), of_cell)
    parts = LstmGates(
        input=sigmoid_backward(of_cell * gates.cell, gates.input),
        forget=sigmoid_backward(of_cell * cell, gates.forget),
        cell=tanh_backward(of_cell * gates.input, gates.cell),
        output=sigmoid_backward(of_hidden * activated, gates.output),
    )
    of_gates = ops.concat(parts, 1)
    return [of_gates, of_cell * gates.forget, _summed(of_gates, has_bias)]


@aten_op("_thnn_fused_gru_cell")
def gru_cell(
    from_input: Value,
    from_hidden: Value,
    hidden: Value,
    input_bias: Value | None = None,
    hidden_bias: Value | None = None,
) -> list[Value]:
    input_parts = GruGates(*split_gates(_biased(from_input, input_bias), 3))
    hidden_parts = GruGates(*split_gates(_biased(from_hidden, hidden_bias), 3))
    next_hidden, gates = recurrent.gru_cell(input_parts, hidden_parts, hidden)
    return [next_hidden, ops.concat([*gates, hidden, hidden_parts.candidate], 1)]


@aten_op("_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient: Value, saved: Value, has_bias: bool) -> list[Value | None]:
    reset, update, candidate, hidden, before_reset = split_gates(saved, 5)
    of_candidate = tanh_backward(gradient * (1 - update), candidate)
    of_reset = sigmoid_backward(of_candidate * before_reset, reset)
    of_update = sigmoid_backward(gradient * (hidden - candidate), update)
    of_input = ops.concat([of_reset, of_update, of_candidate], 1)
    of_hidden = ops.concat([of_reset, of_update, of_candidate * reset], 1)
    return [of_input, of_hidden, gradient * update, _summed(of_input, has_bias), _summed(of_hidden, has_bias)]


# Gives the next states from the two projections and the states.
Cell = Callable[..., list[Value]]


def _run_direction(
    cell: Cell, x: Value, states: Sequence[Value], weights: Sequence[Value], *, has_bias: bool, reverse: bool
) -> tuple[Value, list[Value]]:
    """A weight after the biases projects the hidden state."""
    biases: Sequence[Value | None] = weights[2:4] if has_bias else [None, None]

    def step(from_input: Value, *before: Value) -> list[Value]:
        hidden, *others = cell(from_input, linear(before[0], weights[1], biases[1]), *before)
        return [linear(hidden, weights[-1], None) if len(weights) % 2 else hidden, *others]

    return recurrent.scan(step, linear(x, weights[0], biases[0]), states, reverse=reverse)


def recurrent_layers(
    cell: Cell,
    x: Value,
    initial: Value | Sequence[Value],
    weights: Sequence[Value],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    directions, states = 1 + bidirectional, [initial] if isinstance(initial, Value) else initial
    count, finals = len(weights) // (layers * directions), []
    x = ops.move_axis(x, 1, 0) if batch_first else x
    for first in range(0, layers * directions, directions):
        if first and training and dropout:
            x = drop_out(x, dropout, True)[0]
        outputs = []
        for number in range(first, first + directions):
            own_states = [state[number] for state in states]
            own_weights = weights[number * count : (number + 1) * count]
            output, last = _run_direction(cell, x, own_states, own_weights, has_bias=has_bias, reverse=number > first)
            outputs.append(output)
            finals.append(last)
        x = ops.concat(outputs, 2)
    return [ops.move_axis(x, 0, 1) if batch_first else x, *(ops.stack(parts, 0) for parts in zip(*finals, strict=True))]


_CELLS: dict[str, Cell] = {
    "lstm": lambda from_input, from_hidden, hidden, cell: lstm_cell(from_input, from_hidden, cell)[:2],
    "gru": lambda from_input, from_hidden, hidden: gru_cell(from_input, from_hidden, hidden)[:1],
    "rnn_tanh": lambda from_input, from_hidden, hidden: [ops.tanh(from_input + from_hidden)],
    "rnn_relu": lambda from_input, from_hidden, hidden: [ops.relu(from_input + from_hidden)],
}
for _name, _cell in _CELLS.items():
    aten_op(f"{_name}.input")(partial(recurrent_layers, _cell))
