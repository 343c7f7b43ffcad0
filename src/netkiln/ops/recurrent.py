"""The cells of recurrent layers, and the scan that applies one along a sequence.

A cell takes what the input and the hidden state add to each gate. Formats differ in how they order the gates.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from netkiln.ir import Value
from netkiln.ops.control import loop
from netkiln.ops.elementwise import tanh, where
from netkiln.ops.indexing import gather
from netkiln.ops.movement import flip, full, narrow
from netkiln.ops.nn import sigmoid

Activation: TypeAlias = Callable[[Value], Value]
Step: TypeAlias = Callable[..., Sequence[Value]]  # from one time's input and the states to the next, hidden first


class LstmGates(NamedTuple):
    input: Value
    forget: Value
    cell: Value
    output: Value


class GruGates(NamedTuple):
    reset: Value
    update: Value
    candidate: Value


def split_gates(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [narrow(x, -1, index * size, size) for index in range(count)]


def lstm_cell(
    sums: LstmGates,
    cell: Value,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    *,
    peepholes: Sequence[Value | None] = (None, None, None),
    coupled: bool = False,
) -> tuple[Value, Value, LstmGates]:
    """The next hidden and cell states, and the gates (Hochreiter and Schmidhuber, 1997).

    `peepholes` are of the input, forget and output gates. If `coupled`, the cell forgets as much as it takes in.
    """
    of_gates, of_candidate, of_state = activations

    def gate(total: Value, peephole: Value | None, state: Value) -> Value:
        return of_gates(total if peephole is None else total + peephole * state)

    input_gate = gate(sums.input, peepholes[0], cell)
    forget_gate = 1 - input_gate if coupled else gate(sums.forget, peepholes[1], cell)
    cell_gate = of_candidate(sums.cell)
    cell = forget_gate * cell + input_gate * cell_gate
    output_gate = gate(sums.output, peepholes[2], cell)
    return output_gate * of_state(cell), cell, LstmGates(input_gate, forget_gate, cell_gate, output_gate)


def gru_cell(
    from_input: GruGates,
    from_hidden: GruGates,
    hidden: Value,
    activations: Sequence[Activation] = (sigmoid, tanh),
    *,
    project_after_reset: Activation | None = None,
) -> tuple[Value, GruGates]:
    """The next hidden state, and the gates (Cho et al., 2014).

    The reset gate scales `from_hidden.candidate`. With `project_after_reset`, that is the state itself, unprojected.
    """
    of_gates, of_candidate = activations
    reset = of_gates(from_input.reset + from_hidden.reset)
    update = of_gates(from_input.update + from_hidden.update)
    recalled = reset * from_hidden.candidate
    recalled = project_after_reset(recalled) if project_after_reset else recalled
    candidate = of_candidate(from_input.candidate + recalled)
    return (1 - update) * candidate + update * hidden, GruGates(reset, update, candidate)


def scan(
    step: Step, inputs: Value, states: Sequence[Value], *, lengths: Value | None = None, reverse: bool = False
) -> tuple[Value, list[Value]]:
    """Every step's hidden state, and the last states. Past its length, a sample keeps its states and gives zeros."""
    steps = inputs.shape[0]

    def advance(trip: Value, *before: Value) -> tuple[bool, Sequence[Value], Sequence[Value]]:
        time = (steps - 1) - trip if reverse else trip
        after = step(gather(inputs, [time]), *before)
        if lengths is None:
            return True, after, after[:1]
        kept = [where(time < lengths, new, old) for new, old in zip(after, before, strict=True)]
        return True, kept, [where(time < lengths, after[0], 0)]

    if steps == 0:
        return full([0, *states[0].shape], 0, inputs.dtype), list(states)
    last, (outputs,) = loop(steps, states, advance)
    if lengths is not None:
        last = [where(lengths > 0, state, 0) for state in last]
    return flip(outputs, 0) if reverse else outputs, last
