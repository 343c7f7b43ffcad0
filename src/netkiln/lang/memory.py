"""Typed pointers and variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from netkiln.base.dtypes import BOOL, INT32, INT64, UINT8, DType
from netkiln.lang.expr import Expr, Number, alike, llvm_type, mangled

if TYPE_CHECKING:
    from netkiln.lang.kernel import Kernel

POINTER = ir.PointerType()


class Pointer:
    """The address of elements of one dtype. Offsets count elements. A bool is a byte in memory."""

    def __init__(self, k: Kernel, value: Any, dtype: DType) -> None:
        self.k, self.value, self.dtype = k, value, dtype
        self._stored = UINT8 if dtype == BOOL else dtype

    def __add__(self, offset: Expr | int) -> Pointer:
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
    def address(self) -> Expr:
        return Expr(self.k, self.k.builder.ptrtoint(self.value, llvm_type(INT64)), INT64)

    def only_if(self, condition: Expr, otherwise: Pointer) -> Pointer:
        return Pointer(self.k, self.k.builder.select(condition.value, self.value, otherwise.value), self.dtype)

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
            return _joined([self._masked_load("load", "p0", (self + at[0]).value, part) for at, part in pieces])
        load = self.k.builder.load(self.value, typ=llvm_type(self._stored, lanes), align=self.dtype.itemsize)
        if unchanging:
            load.set_metadata("invariant.load", self.k.builder.module.add_metadata([]))
        return self._loaded(load, lanes)

    def store(self, value: Number, mask: Expr | None = None) -> None:
        if mask is None:
            self.k.builder.store(self._storable(value).value, self.value, align=self.dtype.itemsize)
        elif mask.lanes == 1:
            with self.k.when(mask):
                self.store(value)
        else:
            stored = self._storable(value).splat(mask.lanes)
            for at, part in self._pieces(mask):
                self._masked_store("store", "p0", (self + at[0]).value, _piece(stored, at), part)

    def gather(self, offsets: Expr, mask: Expr | None = None) -> Expr:
        """The elements at a vector of offsets."""
        mask = self.k.constant(True, BOOL, offsets.lanes) if mask is None else mask
        places = [(self._element(_piece(offsets, at)), part) for at, part in self._pieces(mask)]
        return _joined([self._masked_load("gather", f"v{part.lanes}p0", place, part) for place, part in places])

    def scatter(self, offsets: Expr, value: Expr, mask: Expr | None = None) -> None:
        mask = self.k.constant(True, BOOL, offsets.lanes) if mask is None else mask
        stored = self._storable(value).splat(offsets.lanes)
        self._masked_store("scatter", f"v{offsets.lanes}p0", self._element(offsets), stored, mask)

    def prefetch(self) -> None:
        """Asks for this line to be brought to the second-level cache. Any address is safe."""
        read, locality, data = (llvm_type(INT32)(flag) for flag in (0, 2, 1))
        self.k.call_raw("llvm.prefetch.p0", ir.VoidType(), [self.value, read, locality, data])

    def copy_from(self, source: Pointer, nbytes: Expr) -> None:
        """The two ranges may overlap."""
        operands = [self.value, source.value, nbytes.to(INT64).value, llvm_type(BOOL)(0)]
        self.k.call_raw("llvm.memmove.p0.p0.i64", ir.VoidType(), operands)

    def release(self, value: Number) -> None:
        """An atomic store that comes after this thread's earlier writes. It does not wait for the cache line."""
        stored = self._storable(value).value
        store = self.k.builder.store(stored, self.value, align=self.dtype.itemsize)
        store.__class__, store.ordering = ir.StoreAtomicInstr, "release"  # llvmlite's own refuses an opaque pointer

    # The other atomic operations are sequentially consistent.

    def atomic_load(self) -> Expr:
        load = self.k.builder.load_atomic(self.value, "seq_cst", self.dtype.itemsize, typ=llvm_type(self.dtype))
        return self._loaded(load, 1)

    def atomic(self, operation: str, value: Number) -> Expr:
        """Applies "add", "sub", "and", "or" or "xchg", and gives the old value."""
        return self._loaded(self.k.builder.atomic_rmw(operation, self.value, self._storable(value).value, "seq_cst"), 1)

    def replace_if(self, expected: Number, value: Number) -> Expr:
        """Compare and swap. Gives whether it swapped."""
        old, new = self._storable(expected).value, self._storable(value).value
        pair = self.k.builder.cmpxchg(self.value, old, new, "seq_cst")
        return Expr(self.k, self.k.builder.extract_value(pair, 1), BOOL)

    def _element(self, offsets: Expr) -> Any:
        pointer = self.k.builder.gep(self.value, [offsets.value], source_etype=llvm_type(self._stored))
        pointer.type = POINTER if offsets.lanes == 1 else ir.VectorType(POINTER, offsets.lanes)
        return pointer

    def _loaded(self, value: Any, lanes: int) -> Expr:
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

    def _masked_load(self, kind: str, pointer_name: str, pointer: Any, mask: Expr) -> Expr:
        type, name = llvm_type(self._stored, mask.lanes), mangled(self._stored, mask.lanes)
        operands = [pointer, llvm_type(INT32)(self.dtype.itemsize), mask.value, type(None)]
        return self._loaded(self.k.call_raw(f"llvm.masked.{kind}.{name}.{pointer_name}", type, operands), mask.lanes)

    def _masked_store(self, kind: str, pointer_name: str, pointer: Any, value: Expr, mask: Expr) -> None:
        name = f"llvm.masked.{kind}.{mangled(self._stored, mask.lanes)}.{pointer_name}"
        self.k.call_raw(name, ir.VoidType(), [value.value, pointer, llvm_type(INT32)(self.dtype.itemsize), mask.value])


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
        self._slot = initial.k.allocate(initial.value.type)
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._like.with_value(self._like.builder.load(self._slot, typ=self._like.value.type))

    @value.setter
    def value(self, value: Number) -> None:
        self._like.builder.store(alike(self._like, value)[1].value, self._slot)
