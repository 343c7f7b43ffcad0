"""The command `chat`."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from netkiln.base.errors import InputError
from netkiln.cli.display import note, progress
from netkiln.cli.interrupts import let_interrupts_be_caught
from netkiln.cli.sources import ModelFile
from netkiln.text import TextModel, load
from netkiln.text.generating import Reply

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey
_ROOM_TO_REPLY = 8  # the context is this many times what is kept free for a reply
_GREETING = "Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /exit ends."


class _Conversation:
    def __init__(self, model: TextModel, system: str | None, options: Mapping[str, Any]) -> None:
        self._model, self._context, self._options = model, model._new_context(), options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def answer(self, text: str) -> None:
        turns = [*self.turns, {"role": "user", "content": text}]
        most = self._context.limit - self._context.limit // _ROOM_TO_REPLY
        while len(turns) > 1 and len(self._model._prompt_tokens([*self._opening, *turns])) > most:
            del turns[:2]
        reply = self._model._reply(self._context, [*self._opening, *turns], self._options)
        if len(turns) <= len(self.turns):
            note("[The context is full, so the earliest turns are forgotten.]")
        self.turns = [*turns, {"role": "assistant", "content": _show(reply)}]


def _show(reply: Reply) -> str:
    pieces, ending = [], ""
    try:
        for piece in reply:
            pieces.append(piece)
            print(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], piece), end="", flush=True)
    except KeyboardInterrupt:
        ending = ", stopped"
    print(flush=True)
    note(f"[{len(reply.tokens)} tokens, {reply.tokens_per_second:.1f} tokens/s{ending}]")
    return "".join(pieces)


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # which gives `input` its editing and its history
        note(_GREETING)
    with contextlib.suppress(EOFError):
        while (line := input("\n> " if is_terminal else "").strip()) not in ("/exit", "/quit", "/bye"):
            yield line


def chat(file: ModelFile, prompt: str | None, system: str | None, threads: int | None, options: dict[str, Any]) -> None:
    with progress(f"Opening {file.name}"):
        model = load(file.path, weights=file.options.weights, threads=threads)
    conversation = _Conversation(model, system, options)
    model._reply(model._new_context(), "?", options)  # so that a bad option fails before anything is typed
    for stream, errors in ((sys.stdin, "replace"), (sys.stdout, "backslashreplace")):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors=errors)
    if prompt is not None:
        if model._has_template:
            conversation.answer(prompt)
        else:
            _show(model.stream(prompt, **options))
        return
    if not model._has_template:
        raise InputError(
            f"'{file.name}' has no chat template, so it cannot converse. With --prompt, it continues a text."
        )
    let_interrupts_be_caught()
    for line in filter(None, _lines()):
        if line == "/clear":
            conversation.turns = []
            continue
        try:
            conversation.answer(line)
        except InputError as error:
            note(f"error: {error}")
