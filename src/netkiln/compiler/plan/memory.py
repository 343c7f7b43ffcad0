"""The memory plan: where each stored value lives.

Values whose sizes follow from the inputs' shapes share the slots of one arena. The others, which depend on data or
belong to a branch that may not run, share buffers that grow when they must.
"""

from dataclasses import dataclass

from netkiln.base.dtypes import Array
from netkiln.base.errors import CheckKind
from netkiln.compiler.lower.weights import Panels
from netkiln.compiler.plan.program import WEIGHTS, Action, Location, Plan, Reserve
from netkiln.formats.abi import ALIGNMENT
from netkiln.ir import Shape, Size, dim
from netkiln.ops.core import as_shape

TOO_LARGE = "a tensor of {0} bytes does not fit in memory"

_SLOTS_TRIED = 16  # which keeps planning linear
_TYPICAL_SIZE = 64  # what a symbolic size is taken for


@dataclass(eq=False)
class Allocation:
    location: Location
    buffer: int | None = None  # the context's buffer, if it has one to itself
    is_shared: bool = False  # whether later values may take it
    nbytes: Size = 0  # that a slot is known to hold


class Memory:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._free_slots: list[Allocation] = []
        self._free_buffers: list[Allocation] = []
        self._placed: dict[int, Allocation] = {}

    def weight(self, array: Array | Panels) -> Allocation:
        if id(array) not in self._placed:
            self._placed[id(array)] = Allocation(Location(WEIGHTS, self._plan.weight_bytes))
            self._plan.weights.append((self._plan.weight_bytes, array))
            self._plan.weight_bytes += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return self._placed[id(array)]

    def new_buffer(self, name: str) -> Allocation:
        self._plan.buffers += 1
        return Allocation(Location(self._plan.new_register(name)), self._plan.buffers - 1)

    def take_buffer(self) -> Allocation:
        allocation = self._free_buffers.pop() if self._free_buffers else self.new_buffer(f"buffer {self._plan.buffers}")
        allocation.is_shared = True
        return allocation

    def take_slot(self, factors: Shape, origin: str) -> Allocation:
        """The slot that was freed last is the likeliest to be in the cache."""
        nbytes, recent = dim.product(factors), self._free_slots[: -1 - _SLOTS_TRIED : -1]
        allocation = next((slot for slot in recent if dim.is_nonnegative(slot.nbytes - nbytes)), None)
        if allocation is None and recent:
            allocation = max(recent, key=lambda slot: dim.guess(slot.nbytes, _TYPICAL_SIZE))
            allocation.nbytes = nbytes
        if allocation is None:
            register = self._plan.new_register(f"slot {len(self._plan.slots)}")
            allocation = Allocation(Location(register), is_shared=True, nbytes=nbytes)
        else:
            del self._free_slots[-1 - recent.index(allocation)]
        sizes = self._plan.slots.setdefault(allocation.location.register, {})
        if factors not in sizes:
            sizes[factors] = self._plan.checks.add(origin, TOO_LARGE, CheckKind.MEMORY)
        return allocation

    def reserve(self, allocation: Allocation, factors: Shape, origin: str, keep: Size = 0) -> Action:
        assert allocation.buffer is not None
        check = self._plan.checks.add(origin, TOO_LARGE, CheckKind.MEMORY)
        return Reserve(allocation.location.register, allocation.buffer, factors, check, keep)

    def release(self, allocation: Allocation) -> None:
        if allocation.is_shared:
            (self._free_slots if allocation.buffer is None else self._free_buffers).append(allocation)


def byte_factors(shape: Shape, itemsize: int) -> Shape:
    """Kept apart, so that the entry function can see their product overflow."""
    known = dim.product(size for size in shape if isinstance(size, int)) * itemsize
    return as_shape((*(size for size in shape if not isinstance(size, int)), known))
