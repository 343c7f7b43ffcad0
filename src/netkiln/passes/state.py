"""Makes outputs feed inputs from call to call, in the forms that a session can update in place."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from netkiln import ops
from netkiln.base.dtypes import FLOAT16, FLOAT32, INT64
from netkiln.base.errors import InputError
from netkiln.base.state import SESSIONS, StateInfo
from netkiln.ir import Graph, Node, Size, Value, dim
from netkiln.ir.rewrite import Replacement, Rewriter, rewrite
from netkiln.ops.dynamic import CHECKED, checked, read_sizes
from netkiln.ops.elementwise import CAST
from netkiln.ops.indexing import SCATTER
from netkiln.ops.kv_cache import CACHED_ATTENTION, NEW_SESSION, attend_with_past, sessions_input
from netkiln.ops.movement import CONCAT, TRANSPOSE, inverse_order
from netkiln.ops.weights import dequantize_blocks

# How exporters name an output after its input.
_USUAL_NAMES = (
    ("past_key_values", "present"),
    ("past", "present"),
    ("^in_", "out_"),
    ("_in(?![a-z])", "_out"),
    ("^", "new_"),
    ("^", "next_"),
    ("$", "_out"),
    ("$", "_updated"),
    ("$", "N"),
    ("(?<=^[hc])_?0?$", "n"),
)
_MASK_LENGTH = "the attention mask has {0} positions, but the session's and the new ones are {1}"


def pair_names(inputs: Sequence[str], outputs: Sequence[str], state: str | Mapping[str, str]) -> dict[str, str]:
    """From each input to its output. A name that is no input's may be the start of several."""
    if isinstance(state, str):
        guesses = {name: [re.sub(*change, name, count=1) for change in _USUAL_NAMES] for name in inputs}
        pairs = {name: each for name in inputs for each in reversed(guesses[name]) if each != name and each in outputs}
        if not pairs:
            example = "state={'an input': 'the output that feeds it'}"
            raise InputError(f"no input and output have the usual names, such as 'past' and 'present'. Give {example}.")
        return pairs
    pairs = {}
    for given, feeding in state.items():
        names = [given] if given in inputs else [name for name in inputs if name.startswith(given)]
        if not names:
            raise InputError(f"the model has no input named '{given}' to keep as state")
        pairs |= {name: feeding + name.removeprefix(given) for name in names}
    if missing := [name for name in pairs.values() if name not in outputs]:
        raise InputError(f"the model has no output named '{missing[0]}' to keep as state")
    if len(set(pairs.values())) < len(pairs):
        raise InputError("one output cannot feed two inputs as state")
    return pairs


def with_state(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    by_name = {str(value.name): value for value in graph.inputs}
    for name, output in pairs.items():
        past, present = by_name[name], graph.outputs[output]
        sizes = zip(past.shape, present.shape, strict=False)
        differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        if differ or (past.dtype, past.rank) != (present.dtype, present.rank):
            raise InputError(f"output '{output}' is {present.type}, so it cannot feed input '{name}', {past.type}")
    graph = _in_pages(graph, pairs) or graph
    by_name = {str(value.name): value for value in graph.inputs}
    ordinary = dim.symbols_of(*(size for name, value in by_name.items() if name not in pairs for size in value.shape))
    states, updates = [], {}
    for name in filter(by_name.__contains__, pairs):
        past, present = by_name[name], graph.outputs[pairs[name]]
        free = [axis for axis, size in enumerate(past.shape) if not dim.symbols_of(size) <= ordinary]
        growing = [axis for axis in free if _differs(present.shape[axis], past.shape[axis])]
        state = StateInfo(name, pairs[name], tuple(range(past.rank)), max(growing, default=None))
        if present is past:
            state = state._replace(update="keeps")
        elif update := _update_of(past, present):
            updates[name] = update
            state = _stored_for(update, state)
        states.append(state)
    return _in_stored_orders(graph, states, updates)


def with_cache_width(graph: Graph) -> Graph:
    """Beside quantized weights, the cache has 16 bits."""

    def narrow(node: Node, rewriter: Rewriter) -> Replacement:
        is_wide = node.op is CACHED_ATTENTION and node.attrs["dtype"] == FLOAT32
        return node.copy(node.inputs, dtype=FLOAT16).output if is_wide else None

    present = {node.op for node in graph.nodes}
    return rewrite(graph, narrow) if {dequantize_blocks, CACHED_ATTENTION} <= present else graph


def expose_caches(node: Node, rewriter: Rewriter) -> Replacement:
    """A cache that did not become state is passed in and out."""
    return attend_with_past.decompose(*node.inputs, **node.attrs) if node.op is attend_with_past else None


def _differs(present: Size, past: Size) -> bool:
    return present != past and not isinstance(present, int)


def _behind(value: Value, *skipped: object) -> Value:
    while value.op in skipped:
        value = value.node.inputs[0]
    return value


def _update_of(past: Value, present: Value) -> Node | None:
    """The node that appends to `past`, or that writes into it, if that is all that makes `present`."""
    joined = _behind(present, CAST, CHECKED).node
    if joined.op is CONCAT and _behind(joined.inputs[0], CAST, CHECKED) is past:
        if isinstance(past.shape[joined.attrs["axis"]], int):
            return None
        is_lossless = all(each.dtype in (past.dtype, FLOAT32) for each in (*_chain(present), *_chain(joined.inputs[0])))
        return joined if is_lossless else None
    written = _behind(present, TRANSPOSE, CHECKED).node
    if written.op is SCATTER and _behind(written.inputs[0], TRANSPOSE, CHECKED) is past:
        there, back = _order_of(written.inputs[0]), _order_of(present)
        return written if [there[axis] for axis in back] == list(range(past.rank)) else None
    return None


def _chain(value: Value) -> Iterator[Value]:
    yield value
    if value.op in (CAST, CHECKED):
        yield from _chain(value.node.inputs[0])


def _order_of(value: Value) -> tuple[int, ...]:
    """Of the transpositions that lead to it, together."""
    if value.op not in (TRANSPOSE, CHECKED):
        return tuple(range(value.rank))
    before = _order_of(value.node.inputs[0])
    return tuple(before[axis] for axis in value.node.attrs.get("order", range(value.rank)))


def _stored_for(update: Node, state: StateInfo) -> StateInfo:
    """What grows is stored with that axis first, so that its new part goes at its end."""
    if update.op is SCATTER:
        return state._replace(order=_order_of(update.inputs[0]))
    axis = update.attrs["axis"]
    return state._replace(order=(axis, *(each for each in state.order if each != axis)), axis=axis, update="appends")


def _in_stored_orders(graph: Graph, states: list[StateInfo], updates: Mapping[str, Node]) -> Graph:
    new: dict[Value, Value] = {}
    inputs, outputs, defaults = {str(value.name): value for value in graph.inputs}, {}, dict(graph.defaults)
    by_update = {updates[state.input]: state for state in states if state.input in updates}
    for state in by_update.values():
        past = inputs[state.input]
        inputs[state.input] = ops.placeholder(state.input, [past.shape[axis] for axis in state.order], past.dtype)
        new[past] = ops.transpose(inputs[state.input], inverse_order(state.order))
        if state.input in defaults:
            defaults[state.input] = defaults[state.input].transpose(state.order)
    binders = {}
    for old in (node for node in graph.nodes if new.keys().isdisjoint(node.outputs)):
        operands = [new[value] for value in old.inputs]
        if old not in by_update:
            node = old.copy(operands) if old.inputs or old.outputs[0] not in graph.inputs else old
            binders.update(dict.fromkeys(node.binds, node))
            new.update(zip(old.outputs, node.outputs, strict=True))
            continue
        state = by_update[old]
        stored = inputs[state.input]
        if old.op is SCATTER:
            outputs[state.output] = new[old.output] = old.copy([stored, *operands[1:]]).output
        else:
            parts = [ops.cast(ops.transpose(each, state.order), stored.dtype) for each in operands[1:]]
            outputs[state.output] = ops.concat([stored, *parts], 0)
            present = ops.transpose(outputs[state.output], inverse_order(state.order))
            new[old.output] = ops.reshape(ops.cast(present, old.output.dtype), old.output.shape)
    outputs = {name: outputs[name] if name in outputs else new[value] for name, value in graph.outputs.items()}
    return Graph(
        list(inputs.values()),
        outputs,
        defaults=defaults,
        _requirements=graph.requirements,
        _binders=binders,
        _traits=replace(graph.traits, state=tuple(states), buffers=()),
    )


def _in_pages(graph: Graph, pairs: Mapping[str, str]) -> Graph | None:
    """With each attention that alone reads its cache as `CACHED_ATTENTION`, unless the cache's shape is read too."""
    presents = {name: _behind(graph.outputs[output], CAST) for name, output in pairs.items()}

    def pasts_of(node: Node) -> list[Value]:
        pasts = [_behind(each, CAST) for each in node.inputs[3:5]] if node.op is attend_with_past else []
        is_state = [presents.get(str(each.name)) for each in pasts if each in graph.inputs] == list(node.outputs[1:])
        return pasts if is_state and all(graph.uses[each] == 1 for each in node.outputs[1:]) else []

    paged = {past for node in graph.nodes for past in pasts_of(node)}
    if not paged or any(node.op is attend_with_past and not pasts_of(node) for node in graph.nodes):
        return None
    kept, sessions = [value for value in graph.inputs if value not in paged], sessions_input()
    sizes = {(node.inputs[0].shape[0], node.inputs[0].shape[2]) for node in graph.nodes if node.op is attend_with_past}
    if not (sequence_input := next((str(value.name) for value in kept if sizes == {value.shape[:2]}), "")):
        return None
    gone = graph.input_symbols - dim.symbols_of(*(size for value in kept for size in value.shape))
    dropped = {pairs[str(past.name)] for past in paged}
    (longest,) = read_sizes(ops.reduce_max(sessions[:, 1]))

    def attend(node: Node, rewriter: Rewriter) -> Replacement:
        if node.op is not attend_with_past:
            return None
        (batch, heads, count, _), starts = node.inputs[0].shape, node.inputs[5]
        query, key, value = (
            ops.reshape(ops.transpose(x, [0, 2, 1, 3]), [batch * count, x.shape[1], x.shape[3]])
            for x in node.inputs[:3]
        )
        query = checked(query, lambda needs: needs.equal(node.attrs["total"], longest + count, _MASK_LENGTH))
        pasts = ops.clip(ops.reshape(starts, [batch]), 0, ops.reshape(sessions[:, 1], [batch]))
        spans = ops.stack([ops.iota(batch) * ops.full([], count, INT64), pasts], 1)
        dtype = FLOAT16 if _behind(node.inputs[3], CAST).dtype == FLOAT16 else FLOAT32
        result = CACHED_ATTENTION(query, key, value, spans, sessions, scoring=node.attrs["scoring"], dtype=dtype)
        result = ops.transpose(ops.reshape(result, [batch, count, heads, value.shape[2]]), [0, 2, 1, 3])
        return [result, *(ops.full(each.shape, 0, each.dtype) for each in node.outputs[1:])]

    inputs = dict(zip(graph.inputs, (rewritten := rewrite(graph, attend)).inputs, strict=True))
    found = Graph(
        [*(inputs[value] for value in kept), sessions],
        {name: value for name, value in rewritten.outputs.items() if name not in dropped},
        defaults={**graph.defaults, SESSIONS: NEW_SESSION},
        _requirements=[each for each in rewritten.requirements if gone.isdisjoint(each.symbols)],
        _binders={**rewritten.binders, **{symbol: symbol.binder for symbol in dim.symbols_of(longest)}},
        _traits=replace(graph.traits, sequence_input=sequence_input),
    )
    is_unread = gone.isdisjoint(found.free_symbols) and not any(found.uses[inputs[past]] for past in paged)
    return found if is_unread else None
