"""Recurrent layers. An exported one is a loop; on a device PyTorch steps through the cells, which have gradients."""

from collections.abc import Callable, Sequence
from functools import partial

from netkiln import ops
from netkiln.frontends.aten.layers import linear
from netkiln.frontends.aten.operators.activations import sigmoid_backward, tanh_backward
from netkiln.frontends.aten.operators.softmax import dropout as drop_out
from netkiln.frontends.aten.registry import aten_op
from netkiln.ir import Value


def _split(gates: Value, count: int) -> list[Value]:
    parts = ops.reshape(gates, [gates.shape[0], count, gates.shape[1] // count])
    return [parts[:, number] for number in range(count)]


def _biased(gates: Value, bias: Value | None) -> Value:
    return gates if bias is None else gates + bias


def _summed(gradient: Value, has_bias: bool) -> Value | None:
    return ops.reduce_sum(gradient, 0, keepdims=False) if has_bias else None


@aten_op("_thnn_fused_lstm_cell")
def lstm_cell(
    new: Value, old: Value, memory: Value, new_bias: Value | None = None, old_bias: Value | None = None
) -> list[Value]:
    """`new` and `old` are the projections of the input and of the state. The last result is for the gradient."""
    admit, retain, candidate, emit = _split(_biased(new, new_bias) + _biased(old, old_bias), 4)
    admit, retain, candidate, emit = ops.sigmoid(admit), ops.sigmoid(retain), ops.tanh(candidate), ops.sigmoid(emit)
    memory = retain * memory + admit * candidate
    return [emit * ops.tanh(memory), memory, ops.concat([admit, retain, candidate, emit], 1)]


@aten_op("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    of_state: Value | None, of_memory: Value | None, before: Value, after: Value, saved: Value, has_bias: bool
) -> list[Value | None]:
    admit, retain, candidate, emit = _split(saved, 4)
    of_state, squashed = ops.full(after.shape, 0, after.dtype) if of_state is None else of_state, ops.tanh(after)
    of_memory = _biased(tanh_backward(of_state * emit, squashed), of_memory)
    parts = [
        sigmoid_backward(of_memory * candidate, admit),
        sigmoid_backward(of_memory * before, retain),
        tanh_backward(of_memory * admit, candidate),
        sigmoid_backward(of_state * squashed, emit),
    ]
    of_gates = ops.concat(parts, 1)
    return [of_gates, of_memory * retain, _summed(of_gates, has_bias)]


@aten_op("_thnn_fused_gru_cell")
def gru_cell(
    new: Value, old: Value, state: Value, new_bias: Value | None = None, old_bias: Value | None = None
) -> list[Value]:
    news, olds = _split(_biased(new, new_bias), 3), _split(_biased(old, old_bias), 3)
    reset, update = ops.sigmoid(news[0] + olds[0]), ops.sigmoid(news[1] + olds[1])
    candidate = ops.tanh(news[2] + reset * olds[2])
    return [candidate + update * (state - candidate), ops.concat([reset, update, candidate, state, olds[2]], 1)]


@aten_op("_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient: Value, saved: Value, has_bias: bool) -> list[Value | None]:
    reset, update, candidate, state, recurred = _split(saved, 5)
    of_candidate = tanh_backward(gradient * (1 - update), candidate)
    shared = [
        sigmoid_backward(of_candidate * recurred, reset),
        sigmoid_backward(gradient * (state - candidate), update),
    ]
    of_new, of_old = ops.concat([*shared, of_candidate], 1), ops.concat([*shared, of_candidate * reset], 1)
    return [of_new, of_old, gradient * update, _summed(of_new, has_bias), _summed(of_old, has_bias)]


# Gives the next states from the two projections and the states.
Cell = Callable[..., list[Value]]


def _scan(cell: Cell, x: Value, states: Sequence[Value], weights: Sequence[Value], has_bias: bool) -> list[Value]:
    """Every step's output, then the last states. A weight after the biases projects the output."""
    biases: Sequence[Value | None] = weights[2:4] if has_bias else [None, None]
    projected = linear(x, weights[0], biases[0])

    def advance(time: Value, *before: Value) -> tuple[bool, list[Value], list[Value]]:
        after = cell(ops.gather(projected, [time]), linear(before[0], weights[1], biases[1]), *before)
        if len(weights) % 2:
            after[0] = linear(after[0], weights[-1], None)
        return True, after, after[:1]

    last, outputs = ops.loop(x.shape[0], states, advance)
    return [*outputs, *last]


def recur(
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
        x, outputs = drop_out(x, dropout, True)[0] if first and training and dropout else x, []
        for number in range(first, first + directions):
            ordered = partial(ops.flip, axis=0) if number > first else lambda sequence: sequence
            own = weights[number * count : (number + 1) * count]
            output, *last = _scan(cell, ordered(x), [state[number] for state in states], own, has_bias)
            outputs.append(ordered(output))
            finals.append(last)
        x = ops.concat(outputs, 2)
    return [ops.move_axis(x, 0, 1) if batch_first else x, *(ops.stack(parts, 0) for parts in zip(*finals, strict=True))]


aten_op("lstm.input")(partial(recur, lambda new, old, state, memory: lstm_cell(new, old, memory)[:2]))
aten_op("gru.input")(partial(recur, lambda new, old, state: gru_cell(new, old, state)[:1]))
aten_op("rnn_tanh.input")(partial(recur, lambda new, old, state: [ops.tanh(new + old)]))
aten_op("rnn_relu.input")(partial(recur, lambda new, old, state: [ops.relu(new + old)]))
