"""Stage 4: the order of the work, each value's lifetime and place, and the tasks for any number of threads."""

from netkiln.base.state import SESSIONS
from netkiln.compiler.plan.memory import Allocation, Memory
from netkiln.compiler.plan.program import Input, Location, Plan
from netkiln.compiler.plan.region import Region
from netkiln.compiler.select.steps import Selected
from netkiln.kernels.core.launch import THREADS
from netkiln.lang import Target


def plan(selected: Selected, target: Target) -> Plan:
    graph = selected.graph
    planned = Plan(graph, target, buffers=len(graph.inputs))
    memory = Memory(planned)
    for value in graph.inputs:
        name = str(value.name)
        array = None if name == SESSIONS else graph.defaults.get(name)  # that default has no pages
        default = None if array is None else (memory.weight(array).location, array.shape)
        planned.inputs.append(Input(name, value.shape, planned.new_register(f"input '{name}'"), default))
    inputs = [Allocation(Location(each.register)) for each in planned.inputs]
    outputs = [memory.new_buffer(f"output '{name}'") for name in graph.outputs]
    planned.buffers += 1  # the arena
    top = Region(planned, memory, arena_symbols=graph.input_symbols | {THREADS})
    top.add_graph(selected, inputs, outputs)
    planned.actions = top.actions
    return planned
