"""What a model's caller sees in place of the tensors of numbers that its code takes and gives."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from netkiln.base.errors import FileError


@dataclass
class Edges:
    strings: list[str] = field(default_factory=list)  # in the code, each stands as its position here
    string_inputs: list[str] = field(default_factory=list)
    string_outputs: list[str] = field(default_factory=list)
    map_inputs: dict[str, list[Any]] = field(default_factory=dict)  # each with the keys of its columns
    map_outputs: dict[str, list[Any]] = field(default_factory=dict)
    sequence_outputs: dict[str, int | None] = field(default_factory=dict)  # their lengths; None for an empty optional
    outputs: list[str] = field(default_factory=list)  # all of them, in order

    def text(self, outputs: list[str]) -> str:
        """As a manifest holds it, which is nothing if all are tensors of numbers."""
        return "" if self == Edges() else json.dumps(asdict(self) | {"outputs": outputs})

    @staticmethod
    def parse(text: str) -> "Edges":
        try:
            return Edges(**json.loads(text))
        except (RecursionError, TypeError, ValueError) as error:
            raise FileError(f"the model is damaged: its strings and labels cannot be read ({error})") from None


def element_name(sequence: str, position: int) -> str:
    return f"{sequence}[{position}]"


def as_text(data: bytes) -> str:
    """ONNX's strings are bytes, so those that are not UTF-8 must come back as they were."""
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
