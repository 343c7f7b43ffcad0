"""One function's body, as the text of LLVM IR. Types and operands are text too, such as `<8 x float>` and `%7`."""

from collections.abc import Iterator
from contextlib import contextmanager


class Writer:
    """An instruction that only computes is written once: where an earlier one dominates it, it takes that result."""

    def __init__(self) -> None:
        self._prologue: list[str] = []  # the first block stays open, for stack slots and for what is computed once
        self._body = self._lines = ["start:"]
        self._known: dict[str, str] = {}
        self._names = 0
        self.is_open = True  # whether the current block still lacks its terminator

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def get(self, instruction: str) -> str:
        """The result of an instruction that reads or changes memory."""
        result = f"%{self.name()}"
        self._lines.append(f"{result} = {instruction}")
        return result

    def compute(self, instruction: str) -> str:
        if instruction not in self._known:
            self._known[instruction] = self.get(instruction)
        return self._known[instruction]

    def allocate(self, what: str) -> str:
        with self.in_prologue():
            return self.get(f"alloca {what}")

    def end_block(self, terminator: str) -> None:
        self._lines.append(terminator)
        self.is_open = False

    def start_block(self, label: str) -> None:
        """The current block falls through to it, unless it has ended."""
        self._lines.append(f"br label %{label}\n{label}:" if self.is_open else f"{label}:")
        self.is_open = True

    @contextmanager
    def perhaps(self) -> Iterator[None]:
        """For code that may be skipped, whose results later code cannot take."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    @contextmanager
    def in_prologue(self) -> Iterator[None]:
        before, (self._lines, self._known) = (self._lines, self._known), (self._prologue, {})
        yield
        self._lines, self._known = before

    def text(self) -> str:
        return "\n".join(["prologue:", *self._prologue, "br label %start", *self._body])
