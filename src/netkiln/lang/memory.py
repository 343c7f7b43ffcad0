"""Typed pointers and variables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netkiln.base.dtypes import BOOL, INT64, UINT8, DType
from netkiln.lang.expr import Expr, Number, alike, llvm_type, mangled

if TYPE_CHECKING:
    from netkiln.lang.kernel import Kernel


class Pointer:
    """The address of elements of one dtype. Offsets count elements. A bool is a byte in memory."""

    def __init__(self, k: Kernel, value: str, dtype: DType) -> None:
        self.k, self.value, self.dtype = k, value, dtype
        self._stored = UINT8 if dtype == BOOL else dtype

    def __add__(self, offset: Expr | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.to(INT64) if isinstance(offset, Expr) else self.k.constant(offset)
        assert index.lanes == 1
        return Pointer(self.k, self._element(index), self.dtype)

    def __getitem__(self, offset: Expr | int) -> Expr:
        return (self + offset).load()

    def __setitem__(self, offset: Expr | int, value: Number) -> None:
        (self + offset).store(value)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.value, dtype)

    @property
    def typed(self) -> str:
        return f"ptr {self.value}"

    @property
    def address(self) -> Expr:
        return Expr(self.k, self.k.writer.compute(f"ptrtoint {self.typed} to i64"), INT64)

    def only_if(self, condition: Expr, otherwise: Pointer) -> Pointer:
        chosen = self.k.writer.compute(f"select {condition.typed}, {self.typed}, {otherwise.typed}")
        return Pointer(self.k, chosen, self.dtype)

    def load(self, lanes: int = 1, mask: Expr | None = None, *, unchanging: bool = False) -> Expr:
        """Consecutive elements. Lanes outside `mask` are not read, and are 0.

        `unchanging` promises that the kernel does not write there first, which lets the load move out of loops.
        """
        if mask is not None and mask.lanes == 1:  # LLVM's masked accesses take only vectors
            zero = self.k.stack(self.dtype, 1)
            zero.to(UINT8).store(self.k.constant(0, UINT8, self.dtype.itemsize))
            return self.only_if(mask, zero).load()
        if mask is not None:
            pieces = self._pieces(mask)
            return _joined([self._masked_load("load", "p0", (self + at[0]).typed, part) for at, part in pieces])
        load = f"load {llvm_type(self._stored, lanes)}, {self.typed}, align {self.dtype.itemsize}"
        return self._loaded(self.k.writer.get(f"{load}, !invariant.load !0" if unchanging else load), lanes)

    def store(self, value: Number, mask: Expr | None = None) -> None:
        if mask is None:
            self.k.writer.do(f"store {self._storable(value).typed}, {self.typed}, align {self.dtype.itemsize}")
        elif mask.lanes == 1:
            with self.k.when(mask):
                self.store(value)
        else:
            stored = self._storable(value).splat(mask.lanes)
            for at, part in self._pieces(mask):
                self._masked_store("store", "p0", (self + at[0]).typed, _piece(stored, at), part)

    def load_strided(self, stride: int, lanes: int, mask: Expr | None = None) -> Expr:
        """Every `stride`th element, as whole vectors and shuffles. Nothing past the outermost lanes is read."""
        if stride == -1:
            backwards = range(lanes - 1, -1, -1)
            return (
                (self + (1 - lanes)).load(lanes, mask if mask is None else mask.shuffle(backwards)).shuffle(backwards)
            )
        wanted, result = range(0, stride * lanes, stride), None
        for start in (min(each, wanted[-1] + 1 - lanes) for each in range(0, wanted[-1] + 1, lanes)):
            places = range(start, start + lanes)
            own = [place // stride if place in wanted else lanes for place in places]
            part = (self + start).load(lanes, mask if mask is None else mask.shuffle(own, mask & False))
            taken = [place - start if place in places else lanes + lane for lane, place in enumerate(wanted)]
            result = part.shuffle(taken, part if result is None else result)
        assert result is not None
        return result

    def store_first(self, value: Expr, count: int) -> None:
        """That many lanes, as a few whole vectors. Most CPUs have no masked store, or a slow one."""
        for size in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
            start = count & -2 * size
            (self + start).store(value.shuffle(range(start, start + size)))

    def gather(self, offsets: Expr, mask: Expr | None = None) -> Expr:
        """The elements at a vector of offsets."""
        mask = self.k.constant(True, BOOL, offsets.lanes) if mask is None else mask
        places = [(self._elements(_piece(offsets, at)), part) for at, part in self._pieces(mask)]
        return _joined([self._masked_load("gather", f"v{part.lanes}p0", place, part) for place, part in places])

    def scatter(self, offsets: Expr, value: Expr, mask: Expr | None = None) -> None:
        mask = self.k.constant(True, BOOL, offsets.lanes) if mask is None else mask
        stored = self._storable(value).splat(offsets.lanes)
        self._masked_store("scatter", f"v{offsets.lanes}p0", self._elements(offsets), stored, mask)

    def prefetch(self) -> None:
        """Asks for this line to be brought to the second-level cache. Any address is safe."""
        self.k.call_raw("llvm.prefetch.p0", "void", [self.typed, "i32 0", "i32 2", "i32 1"])  # read, locality, data

    def copy_from(self, source: Pointer, nbytes: Expr) -> None:
        """The two ranges may overlap."""
        self.k.call_raw("llvm.memmove.p0.p0.i64", "void", [self.typed, source.typed, nbytes.to(INT64).typed, "i1 0"])

    def release(self, value: Number) -> None:
        """An atomic store that comes after this thread's earlier writes. It does not wait for the cache line."""
        stored = self._storable(value)
        self.k.writer.do(f"store atomic {stored.typed}, {self.typed} release, align {self.dtype.itemsize}")

    # The other atomic operations are sequentially consistent.

    def atomic_load(self) -> Expr:
        load = f"load atomic {llvm_type(self.dtype)}, {self.typed} seq_cst, align {self.dtype.itemsize}"
        return self._loaded(self.k.writer.get(load), 1)

    def atomic(self, operation: str, value: Number) -> Expr:
        """Applies "add", "sub", "and", "or" or "xchg", and gives the old value."""
        change = f"atomicrmw {operation} {self.typed}, {self._storable(value).typed} seq_cst"
        return self._loaded(self.k.writer.get(change), 1)

    def replace_if(self, expected: Number, value: Number) -> Expr:
        """Compare and swap. Gives whether it swapped."""
        old, new = self._storable(expected), self._storable(value)
        pair = self.k.writer.get(f"cmpxchg {self.typed}, {old.typed}, {new.typed} seq_cst seq_cst")
        return old.computed(f"extractvalue {{{old.type}, i1}} {pair}, 1", BOOL)

    def _element(self, offsets: Expr) -> str:
        return self.k.writer.compute(f"getelementptr {llvm_type(self._stored)}, {self.typed}, {offsets.typed}")

    def _elements(self, offsets: Expr) -> str:
        return f"<{offsets.lanes} x ptr> {self._element(offsets)}"

    def _loaded(self, value: str, lanes: int) -> Expr:
        return Expr(self.k, value, self._stored, lanes).to(self.dtype)

    def _storable(self, value: Number) -> Expr:
        if not isinstance(value, Expr):
            return self.k.constant(value, self._stored)
        assert value.dtype == self.dtype, f"{value.dtype} stored as {self.dtype}"
        return value.to(self._stored)

    def _pieces(self, mask: Expr) -> list[tuple[range, Expr]]:
        """LLVM 22 miscompiles a partly constant mask that it splits for AVX2: a half of zeros may turn to ones."""
        target = self.k.target
        is_split = target.architecture == "x86_64" and "avx512f" not in target.features and mask.lanes % 8 == 0
        width = 8 if is_split else mask.lanes
        spans = [range(start, start + width) for start in range(0, mask.lanes, width)]
        return [(span, _piece(mask, span)) for span in spans]

    def _masked_load(self, kind: str, pointer_name: str, pointer: str, mask: Expr) -> Expr:
        type, name = llvm_type(self._stored, mask.lanes), mangled(self._stored, mask.lanes)
        operands = [pointer, f"i32 {self.dtype.itemsize}", mask.typed, f"{type} zeroinitializer"]
        return self._loaded(self.k.call_raw(f"llvm.masked.{kind}.{name}.{pointer_name}", type, operands), mask.lanes)

    def _masked_store(self, kind: str, pointer_name: str, pointer: str, value: Expr, mask: Expr) -> None:
        name = f"llvm.masked.{kind}.{mangled(self._stored, mask.lanes)}.{pointer_name}"
        self.k.call_raw(name, "void", [value.typed, pointer, f"i32 {self.dtype.itemsize}", mask.typed])


def _piece(vector: Expr, lanes: range) -> Expr:
    return vector if len(lanes) == vector.lanes else vector.shuffle(lanes)


def _joined(pieces: list[Expr]) -> Expr:
    """Of which there are a power of two."""
    while len(pieces) > 1:
        pieces = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


class Variable:
    """A value that changes, as in `total.value += x`. It lives in a register."""

    def __init__(self, initial: Expr) -> None:
        self._like = initial
        self._slot = initial.k.writer.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._like.with_value(self._like.k.writer.get(f"load {self._like.type}, ptr {self._slot}"))

    @value.setter
    def value(self, value: Number) -> None:
        self._like.k.writer.do(f"store {alike(self._like, value)[1].typed}, ptr {self._slot}")
