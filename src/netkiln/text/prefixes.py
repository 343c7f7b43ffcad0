"""Prefix caching: finished replies' contexts are kept, so that a conversation's next turn reads only what is new."""

from collections.abc import Iterable, Sequence

from netkiln.api.model import ArtifactModel
from netkiln.base.state import PAGE_POSITIONS
from netkiln.text.context import CacheSize, Context

MOST_IDLE = 32  # contexts
REUSED_TOGETHER = 16  # tokens


def reusable(context: Context, prompt: Sequence[int]) -> int:
    """All its tokens, or else a multiple of `REUSED_TOGETHER`.

    A caller sees how much was reused. If that were exact, they could guess another's text one token at a time.
    """
    shared = context.shared_with(prompt)
    if shared == len(context.tokens) and shared >= REUSED_TOGETHER:
        return shared
    return shared - shared % REUSED_TOGETHER if context.can_cut_back else 0


class PrefixCache:
    def __init__(self, model: ArtifactModel, size: CacheSize) -> None:
        self._model, self._size = model, size
        self._idle: dict[Context, str] = {}  # the least recently used first, each with its caller's key
        self.nbytes = 0

    def keep(self, context: Context, key: str) -> None:
        if len(context.tokens) >= REUSED_TOGETHER:
            self._add(context, key)
        if len(self._idle) > MOST_IDLE:
            self._remove(next(iter(self._idle)))

    def shrink_to(self, nbytes: int) -> None:
        while self._idle and self.nbytes > nbytes:
            self._remove(next(iter(self._idle)))

    def context_for(self, prompt: Sequence[int], key: str, in_use: Iterable[Context], room: int) -> Context:
        """One that holds as much of the prompt as is to be had. It and the idle ones together stay within `room`."""
        idle = [context for context, own in reversed(self._idle.items()) if own == key]
        lengths = {context: reusable(context, prompt) for context in (*idle, *in_use)}
        best = max(lengths, key=lengths.__getitem__, default=None)
        if best is None or not (length := lengths[best]):
            return Context(self._model)
        room -= self._size.of(length)
        if best not in self._idle:
            self.shrink_to(room)
            return best.branch(length)
        self._remove(best)
        held = self._size.of(best.peak)
        # Cutting off much would cost another conversation its prefix, so that is only for want of room.
        if best.peak - length <= 2 * PAGE_POSITIONS or held > room:
            best.cut_back(length)
            return best
        self.shrink_to(room - held)
        self._add(best, key)
        return best.branch(length)

    def _add(self, context: Context, key: str) -> None:
        self._idle[context] = key
        self.nbytes += self._size.of(context.peak)

    def _remove(self, context: Context) -> None:
        del self._idle[context]
        self.nbytes -= self._size.of(context.peak)
