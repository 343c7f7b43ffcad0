"""The positions of a row's largest or smallest elements, in order."""

import operator
from dataclasses import dataclass
from typing import Any

from netkiln.base.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType
from netkiln.ir import Size, dim
from netkiln.kernels.core.evaluate import SCALAR, Lanes, evaluate
from netkiln.kernels.core.formula import Index
from netkiln.kernels.core.loops import for_each_vector
from netkiln.kernels.rows import Row, RowKernel
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, lesser_of, select

_MOST_INSERTED = 48  # keys that an insertion sort takes. A radix sort has a fixed cost for its buckets
_DIGIT_BITS = 8
_SPARE = 32  # entries, for the last vector that comes before a sort

Entries = tuple[Pointer, Pointer]  # keys, and their positions


@dataclass(frozen=True)
class TopIndices(RowKernel):
    """Collects those that beat the worst of the best so far. When they are twice as many as wanted, it sorts them."""

    rank: Index  # the index of the results
    largest: bool

    @property
    def capacity(self) -> Size:
        return dim.minimum(2 * self.rank.extent, self.along.extent) + _SPARE

    @property
    def scratch_bytes(self) -> Size:
        return 4 * self.capacity * INT64.itemsize

    def emit_row(self, row: Row) -> None:
        k, count, dtype = row.k, row.k.size(self.rank.extent), UINT64 if self.dtype.itemsize == 8 else UINT32
        keys, positions, *spare = (row.memory.to(INT64) + k.size(part * self.capacity) for part in range(4))
        keys, filled, bar = keys.to(dtype), k.variable(0), k.variable(k.constant(-1, dtype))
        has_bar = k.variable(k.constant(False, BOOL))

        def sort() -> None:
            k.call(_sort_function(k.module, dtype), keys, positions, *spare, filled.value)

        def collect(lanes: Lanes) -> None:
            own = _key(evaluate(k, row.launch, self.source, lanes), self.largest)
            passes = (own < bar.value) | ~has_bar.value
            passes = passes if lanes.mask is None else passes & lanes.mask
            with k.when(passes.fold_lanes(operator.or_), likely=False):
                for lane in range(lanes.count):  # without a branch, which could not be predicted
                    keys[filled.value], positions[filled.value] = own.lane(lane), k.symbols[self.along] + lane
                    filled.value += passes.lane(lane).to(INT64)
                with k.when(filled.value > 2 * count):
                    sort()
                    filled.value, bar.value, has_bar.value = count, keys[count - 1], True

        with k.when(count > 0):
            for_each_vector(k, self.along, k.target.lanes(dtype), collect)
            sort()
            with k.loop(lesser_of(count, filled.value)) as k.symbols[self.rank]:
                evaluate(k, row.launch, self.epilogue, SCALAR, positions[k.symbols[self.rank]])


def _key(x: Expr, largest: bool) -> Expr:
    """An unsigned number that is smaller the sooner `x` comes. NaN is the largest, and the zeros are equal."""
    signed, unsigned = (INT64, UINT64) if x.dtype.itemsize == 8 else (INT32, UINT32)
    top = 8 * signed.itemsize - 1
    if x.is_float:
        bits = (x + 0.0).bits_as(signed)
        key = select(x.equals(x), bits ^ ((bits >> top) | (1 << top)), -1).bits_as(unsigned)
    else:
        key = x.to(signed).bits_as(unsigned) ^ (1 << top) if x.is_signed else x.to(unsigned)
    return ~key if largest else key


def _sort_function(module: Module, dtype: DType) -> Function:
    """`sort(keys, positions, spare_keys, spare_positions, count)`, which is stable."""

    def write(k: Kernel, keys: Pointer, positions: Pointer, *more: Any) -> None:
        spare_keys, spare_positions, count = more
        few, many = k.branch(count <= _MOST_INSERTED)
        with few:
            _insertion_sort(k, keys, positions, count)
        with many:
            _radix_sort(k, (keys, positions), (spare_keys, spare_positions), count)

    return module.function("sort", [*[PointerTo(dtype), PointerTo(INT64)] * 2, INT64], write, key=dtype)


def _insertion_sort(k: Kernel, keys: Pointer, positions: Pointer, count: Expr) -> None:
    with k.loop(count, 1) as entry:
        key, position, hole = keys[entry], positions[entry], k.variable(entry)
        with k.loop_while(lambda: (hole.value > 0) & (keys[select(hole.value > 0, hole.value - 1, 0)] > key)):
            keys[hole.value], positions[hole.value] = keys[hole.value - 1], positions[hole.value - 1]
            hole.value -= 1
        keys[hole.value], positions[hole.value] = key, position


def _radix_sort(k: Kernel, home: Entries, spare: Entries, count: Expr) -> None:
    """The least significant digit first. One in which all the keys agree is skipped."""
    dtype, buckets = home[0].dtype, 2**_DIGIT_BITS
    starts, differences = k.stack(INT64, buckets), k.variable(k.constant(0, dtype))
    is_away = k.variable(k.constant(False, BOOL))
    with k.loop(count) as entry:
        differences.value |= home[0][entry] ^ home[0][0]
    with k.loop(8 * dtype.itemsize, step=_DIGIT_BITS) as shift:

        def digit(key: Expr) -> Expr:
            shifted: Expr = (key >> shift.to(dtype)) & (buckets - 1)
            return shifted.to(INT64)

        with k.when(digit(differences.value).differs(0)):
            keys, positions = (b.only_if(is_away.value, a) for a, b in zip(home, spare, strict=True))
            new_keys, new_positions = (a.only_if(is_away.value, b) for a, b in zip(home, spare, strict=True))
            with k.loop(buckets, step=4) as bucket:
                (starts + bucket).store(k.constant(0, INT64, 4))
            with k.loop(count) as entry:
                starts[digit(keys[entry])] += 1
            total = k.variable(0)
            with k.loop(buckets) as bucket:
                starts[bucket], total.value = total.value, total.value + starts[bucket]
            with k.loop(count) as entry:
                key = keys[entry]
                place = starts[digit(key)]
                new_keys[place], new_positions[place], starts[digit(key)] = key, positions[entry], place + 1
            is_away.value = ~is_away.value
    with k.when(is_away.value):
        for destination, source in zip(home, spare, strict=True):
            destination.copy_from(source, count * source.dtype.itemsize)
