"""torch_npu's layouts and masks for attention, as the arguments of netkiln's."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netkiln.compat.npu.registry import Ints, Maybe, choose, integers
from netkiln.frontends.aten.errors import Invalid, Missing
from netkiln.torch import fused

UNLIMITED = 2**31 - 1
# The axes that give (batch, heads, length, size), once H has been split into N and D, or T into B and S.
_ORDERS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
_ORDERS |= {"TND": (0, 2, 1, 3), "NTD": (0, 2, 1, 3), "NSD": (0, 1, 2, 3), "NBSD": (1, 0, 2, 3)}


class Layout(NamedTuple):
    """`numbers` has each sequence's length or, where sequences lie end to end, its end."""

    name: str
    numbers: Ints = None

    @property
    def is_joined(self) -> bool:
        return "T" in self.name

    @property
    def _lengths(self) -> Sequence[int]:
        if self.is_joined and not self.numbers:
            raise Invalid(f"the layout {self.name} needs the ends of the sequences")
        return (
            [b - a for a, b in pairwise([0, *self.numbers])] if self.is_joined and self.numbers else self.numbers or ()
        )

    def lengths(self, x: Tensor) -> Maybe:
        """One for each of the batch of `x`."""
        return integers(self._lengths[: len(x)], x).expand(len(x)) if self._lengths else None

    def heads_first(self, x: Tensor, heads: int) -> Tensor:
        order = choose("input_layout", self.name, _ORDERS)
        if self.is_joined:
            rows, longest = x.transpose(0, 1) if self.name == "NTD" else x, max(self._lengths)
            x = fused.pad_sequences(rows, integers(self.numbers or (), x), longest)
        elif x.ndim == 3:
            x = x[None] if self.name == "NSD" else x.unflatten(-1, (heads, -1))
        return x.permute(order)

    def restored(self, x: Tensor, rows: int) -> Tensor:
        """The inverse of `heads_first`. `rows` counts the tokens, where sequences lie end to end."""
        x = x.movedim((0, 1, 2, 3), choose("input_layout", self.name, _ORDERS))
        if self.is_joined:
            x = fused.join_sequences(x, integers(self.numbers or (), x), rows)
        x = {"NTD": x.transpose(0, 1), "NSD": x[0]}.get(self.name, x)
        return (x.flatten(-2) if self.name.endswith("H") else x).contiguous()

    def rows(self, x: Tensor) -> int:
        return x.shape[self.name == "NTD"]


def for_scores(x: Maybe, queries: int, keys: int) -> Maybe:
    """A mask or a bias may be larger than the scores. One of three axes has none for the heads."""
    return None if x is None else (x[:, None] if x.ndim == 3 else x)[..., :queries, :keys]


def masking(excluded: Maybe, mode: int, behind: int, ahead: int, queries: int, keys: int) -> dict[str, Any]:
    """Modes 2 to 4 come with a triangle of a fixed size, which says nothing that the mode does not."""
    band = {"behind": None if behind >= UNLIMITED else behind, "ahead": None if ahead >= UNLIMITED else ahead}
    if excluded is None:
        return {}
    if mode in (2, 3, 4):
        return {"from_end": mode != 2, **(band if mode == 4 else {"ahead": 0})}
    if mode not in (0, 1, 5):
        raise Missing(f"netkiln compat does not provide sparse_mode {mode}")
    return {"mask": for_scores(torch.logical_not(excluded), queries, keys), **(band if mode == 0 else {})}
