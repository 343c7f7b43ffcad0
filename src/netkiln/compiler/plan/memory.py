"""The memory plan: where each stored value lives.

Values whose sizes follow from the inputs' shapes share the slots of one arena. The others, which depend on data or
belong to a branch that may not run, share buffers that grow when they must.
"""

from dataclasses import dataclass

from netkiln.base.dtypes import Array
from netkiln.compiler.plan.program import WEIGHTS, Action, Location, Program, Reserve
from netkiln.formats.abi import ALIGNMENT
from netkiln.ir import Shape, Size, dim
from netkiln.ops.core import as_shape

TOO_LARGE = "a tensor of {0} bytes does not fit in memory"


@dataclass(eq=False)
class Home:
    location: Location
    buffer: int | None = None  # the context's buffer, if it has one to itself
    is_shared: bool = False  # whether later values may take it
    nbytes: Size = 0  # that a slot is known to hold


class Memory:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._free_slots: list[Home] = []
        self._free_buffers: list[Home] = []
        self._placed: dict[int, Home] = {}
        self.weights: list[tuple[int, Array]] = []
        self.weight_bytes = 0

    def weight(self, array: Array) -> Home:
        if id(array) not in self._placed:
            self._placed[id(array)] = Home(Location(WEIGHTS, self.weight_bytes))
            self.weights.append((self.weight_bytes, array))
            self.weight_bytes += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return self._placed[id(array)]

    def new_buffer(self) -> Home:
        self._program.buffers += 1
        return Home(Location(self._program.new_register()), self._program.buffers - 1)

    def take_buffer(self) -> Home:
        home = self._free_buffers.pop() if self._free_buffers else self.new_buffer()
        home.is_shared = True
        return home

    def take_slot(self, factors: Shape, origin: str) -> Home:
        """The slot that was freed last is the likeliest to be in the cache."""
        nbytes, recent = dim.product(factors), self._free_slots[:-17:-1]
        home = next((slot for slot in recent if dim.is_nonnegative(slot.nbytes - nbytes)), None)
        if home is None and recent:
            home = max(recent, key=lambda slot: dim.guess(slot.nbytes, 64))
            home.nbytes = nbytes
        if home is None:
            home = Home(Location(self._program.new_register()), is_shared=True, nbytes=nbytes)
        else:
            del self._free_slots[-1 - recent.index(home)]
        sizes = self._program.slots.setdefault(home.location.register, {})
        if factors not in sizes:
            sizes[factors] = self._program.add_check(origin, TOO_LARGE)
        return home

    def reserve(self, home: Home, factors: Shape, origin: str, keep: Size = 0) -> Action:
        assert home.buffer is not None
        return Reserve(home.location.register, home.buffer, factors, self._program.add_check(origin, TOO_LARGE), keep)

    def release(self, home: Home) -> None:
        if home.is_shared:
            (self._free_slots if home.buffer is None else self._free_buffers).append(home)


def byte_factors(shape: Shape, itemsize: int) -> Shape:
    """Kept apart, so that the entry function can see their product overflow."""
    known = dim.product(size for size in shape if isinstance(size, int)) * itemsize
    return as_shape((*(size for size in shape if not isinstance(size, int)), known))
