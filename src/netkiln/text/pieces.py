"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT = 8  # tokens


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after those of the last piece."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode, self._context, self._pending = decode, list(before[-_CONTEXT:]), list[int]()
        self._sent = 0  # characters of the pending tokens

    def add(self, token: int) -> str:
        """The new whole characters."""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        whole = text.rstrip(_REPLACEMENT)
        piece, self._sent = whole[self._sent :], max(len(whole), self._sent)
        if text and whole == text:
            self._context, self._pending, self._sent = self._pending, [], 0
        return piece


class StopStrings:
    """Holds text back while it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.has_stopped = stops, "", False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self.held = text[cut:]
        return text[:cut]
