"""Quantizes weights alone, and uses samples to make up for their rounding."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from netkiln.base.dtypes import FLOAT32
from netkiln.base.errors import InputError
from netkiln.formats import texts
from netkiln.ir import Graph, Value
from netkiln.ops.linear import MATMUL
from netkiln.passes.block_quantize import choose_bits, prepared, quantize_weights, search_scales
from netkiln.passes.stored import Stored, is_row_lookup, table_of, weights_of
from netkiln.quant.gptq import Compensated, Hessian, compensate
from netkiln.quant.probe import Probe, Sample, Samples, labelled
from netkiln.text.encoding import FIELDS

_HESSIAN_BYTES = 2**30  # at one time; a larger model runs its samples again for the rest
_LONGEST_TEXT = 512  # tokens; a longer text makes several samples


class Compensation(NamedTuple):
    graph: Graph
    samples: list[Sample]
    layers: dict[str, Compensated]


def quantize_with_samples(
    graph: Graph, samples: Samples, bits: int, on_progress: Callable[[str], None]
) -> Compensation:
    graph = prepared(graph)
    widths = choose_bits(graph, bits)
    readers = _readers(graph, widths)
    given, encode = labelled(samples), _encoder(graph)
    first = next(given, None)
    if first is None:
        raise InputError("there are no samples")
    on_progress("Compiling the float model")
    probe = Probe(graph, list(readers))
    checked = [probe.checked(each) for sample in chain([first], given) for each in encode(sample)]
    if not checked:
        raise InputError("the samples are all empty")
    done: dict[Hashable, Compensated] = {}
    layers: dict[str, Compensated] = {}
    for group in _groups(readers):
        hessians = {value: Hessian(readers[value][0][1].depth) for value in group}
        for number, sample in enumerate(checked, 1):
            on_progress(f"Running sample {number} of {len(checked)}")
            for value, rows in probe.watch(sample):
                if value in hessians:
                    hessians[value].add(rows)
        for value in group:
            hessian = hessians.pop(value)
            for name, matrix in readers[value] if hessian.rows else ():
                on_progress(f"Rounding {name}")
                layers[name] = done[matrix.identity] = compensate(matrix, widths[matrix.identity], hessian)

    def quantizer(matrix: Stored, bits: int) -> Stored:
        return done[matrix.identity].stored if matrix.identity in done else search_scales(matrix, bits)

    return Compensation(quantize_weights(graph, bits, quantizer), checked, layers)


def _readers(graph: Graph, widths: Mapping[Hashable, int]) -> dict[Value, list[tuple[str, Stored]]]:
    """Each left operand, with the matrices that serve it alone and their names."""
    uses: dict[Hashable, list[tuple[Value, str, Stored]]] = defaultdict(list)
    for number, node in enumerate(graph.nodes):
        if node.op is MATMUL and (found := weights_of(node)) and found.choice is None:
            uses[found.stored.identity].append((node.inputs[0], node.origin or f"product {number}", found.stored))
    tables = {each.identity for node in graph.nodes if is_row_lookup(node) and (each := table_of(node.inputs[0]))}
    readers = defaultdict(list)
    for identity, ((left, name, matrix), *others) in uses.items():
        if identity in widths and identity not in tables and not others:
            readers[left].append((name, matrix))
    return readers


def _groups(readers: Mapping[Value, list[tuple[str, Stored]]]) -> Iterator[list[Value]]:
    group, nbytes = list[Value](), 0
    for value, matrices in readers.items():
        own = matrices[0][1].depth ** 2 * FLOAT32.itemsize
        if group and nbytes + own > _HESSIAN_BYTES:
            yield group
            group, nbytes = [], 0
        group.append(value)
        nbytes += own
    if group:
        yield group


def _encoder(graph: Graph) -> Callable[[Sample], Iterator[Sample]]:
    """With a checkpoint's own tokenizer, for the samples that are texts."""
    names = [str(value.name) for value in graph.inputs if value.name in FIELDS]

    @cache
    def tokens() -> Any:
        if texts.TOKENIZER not in graph.traits.attachments:
            raise InputError("a sample is a text, but the model has no tokenizer. Give dicts of its inputs.")
        from netkiln.text.tokens import Tokens

        return Tokens(graph.traits.attachments[texts.TOKENIZER])

    def encode(sample: Sample) -> Iterator[Sample]:
        if not isinstance(sample.inputs, str):
            yield sample
            return
        encoding = tokens().encode(sample.inputs)
        most = min(graph.traits.context, _LONGEST_TEXT) or max(len(encoding), 1)
        for start in range(0, len(encoding), most):
            yield Sample(
                sample.label, {name: [getattr(encoding, FIELDS[name])[start : start + most]] for name in names}
            )

    return encode
