"""Joins a sliding window with the products next to it, where the picture between them would not stay in the cache."""

from collections import Counter
from collections.abc import Collection, Sequence

from netkiln.compiler.fuse.views import flatten, position_of
from netkiln.compiler.lower.operators import TYPICAL_SIDE
from netkiln.compiler.select.builder import Step, Work, touched
from netkiln.compiler.select.tracing import Operands
from netkiln.ir import Size, Value, dim
from netkiln.kernels.conv.block import AFTER, BEFORE, FusedBlock, Part, R
from netkiln.kernels.conv.depthwise import Depthwise
from netkiln.kernels.core.formula import Formula, Index, Load, Store
from netkiln.kernels.core.loops import count_of
from netkiln.kernels.gemm.driver import MatMul
from netkiln.lang import Target


def chain_steps(work: Sequence[Work], outputs: Collection[Value], target: Target) -> list[Work]:
    users = Counter([*outputs, *(value for item in work for value in touched(item))])
    pending: list[Work] = []
    items = list(reversed(work))
    while items:
        item = items.pop()
        if isinstance(item, Step) and isinstance(slide := item.kernel, Depthwise) and len(slide.lines) == 2:
            first, last = _product(pending[-1:], target), _product(items[-1:], target)
            if first and not (users[first.result] == 2 and _feeds_window(first, item, target)):
                first = None
            if last and not (users[item.result] == 2 and _feeds_product(item, last, target)):
                last = None
            del pending[len(pending) - bool(first) :], items[len(items) - bool(last) :]
            item = _chained(first, item, last, target) if first or last else item
        pending.append(item)
    return pending


def _product(items: Sequence[Work], target: Target) -> Step | None:
    """The one item, if it is a product whose weights can stay in the cache beside the lines."""
    for item in items:
        if isinstance(item, Step) and isinstance(product := item.kernel, MatMul) and count_of(product.batch) == 1:
            nbytes = product.panel_count * product.panel_size * product.panels.dtype.itemsize
            return item if dim.bounds(nbytes)[1] <= target.l2_bytes // 4 else None
    return None


def _feeds_window(first: Step, window: Step, target: Target) -> bool:
    product, slide = first.kernel, window.kernel
    assert isinstance(product, MatMul) and isinstance(slide, Depthwise)
    picture = (slide.lines[0], *slide.under, slide.channel)
    reads = _accesses(window, first.result, slide.source, slide.weight, slide.epilogue)
    return (
        _is_passed(first, window, picture, target)
        and _accesses(first, first.result, product.epilogue) == [_dense((product.row, product.column))]
        and reads == _accesses(window, first.result, slide.source) == [_dense(picture)]
        and (product.row.extent, product.column.extent) == (count_of(picture[:-1]), slide.channel.extent)
    )


def _feeds_product(window: Step, last: Step, target: Target) -> bool:
    slide, product = window.kernel, last.kernel
    assert isinstance(product, MatMul) and isinstance(slide, Depthwise)
    picture = (*slide.lines, slide.across, slide.channel)
    reads = _accesses(last, window.result, Formula((product.left, product.panels)), product.epilogue)
    return (
        _is_passed(window, last, picture, target)
        and _accesses(window, window.result, slide.epilogue) == [_dense(picture)]
        and reads == _accesses(last, window.result, Formula((product.left,))) == [product.row.at * slide.channel.extent]
        and (product.row.extent, product.depth * product.tile.factors.group)
        == (count_of(picture[:-1]), slide.channel.extent)
        and not product.left.guards
    )


def _is_passed(source: Step, user: Step, picture: Sequence[Index], target: Target) -> bool:
    is_large = dim.guess(count_of(picture[1:]), TYPICAL_SIDE) * source.result.dtype.itemsize > target.l2_bytes
    return is_large and source.result.size == count_of(picture) and not source.operands.checks + user.operands.checks


def _dense(indices: Sequence[Index]) -> Size:
    return flatten(position_of(indices), tuple(each.extent for each in indices))


def _accesses(step: Step, value: Value, *formulas: Formula | None) -> list[Size]:
    """The offsets at which the formulas read or write `value`."""
    terms = [term for formula in formulas if formula for term in formula.terms if isinstance(term, Load | Store)]
    addresses = step.operands.addresses
    return [term.offset + addresses[term.operand][1] for term in terms if addresses[term.operand][0] is value]


def _chained(first: Step | None, window: Step, last: Step | None, target: Target) -> Step:
    slide, operands, steps = window.kernel, Operands(window.operands.stored), [*filter(None, (first, window, last))]
    assert isinstance(slide, Depthwise)
    passed = {step.result: name for step, name in ((first, BEFORE), (last and window, AFTER)) if step}

    def part(step: Step, kind: type[R]) -> Part[R]:
        assert isinstance(step.kernel, kind)
        operands.nodes.update(step.operands.nodes)
        places = [passed.get(value) or operands.place(value, start)[0] for value, start in step.operands.addresses]
        return Part(step.kernel, tuple(places))

    before = first.result.dtype.itemsize * slide.under[1].extent * slide.channel.extent if first else 0
    after = window.result.dtype.itemsize * slide.across.extent * slide.channel.extent if last else 0
    parts = part(first, MatMul) if first else None, part(window, Depthwise), part(last, MatMul) if last else None
    chain = FusedBlock(*parts, (before, after), target.l2_bytes)
    return Step(chain, operands, steps[-1].result, sum(step.flops for step in steps), ())
