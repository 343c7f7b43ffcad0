"""What a graph, a `.kiln` file and a session all know of a model's state."""

from typing import Literal, NamedTuple

# The input that describes a call's sequences to `CACHED_ATTENTION`. It holds addresses, so only a session may give it.
SESSIONS = "netkiln.sessions"
PAGE_POSITIONS = 64  # in a page of the KV cache. It is part of the `.kiln` format


class StateInfo(NamedTuple):
    """An input that an output feeds. Both have the model's own axes in the `order` that suits the update."""

    input: str
    output: str
    order: tuple[int, ...]
    axis: int | None = None  # of the model's own, along which it starts empty and grows
    update: Literal["replaces", "appends", "keeps"] = "replaces"
    in_place: bool = False  # whether the output may be given the input's own memory
