"""Calls of tools. Each family of models spells them its own way, and its chat template shows which."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from netkiln.base.errors import InputError
from netkiln.text.pieces import StopStrings
from netkiln.text.templates import ChatTemplate

_NAME, _CONTENT, _ARGUMENTS = "probe_function", "probe content", {"probe_key": "probe value"}
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A probe.", "parameters": _PARAMETERS}}
_CALL = {"id": "probe0000", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_ANY_TEXT = r"/(.|\n)*/"

Spelling: TypeAlias = Callable[[str], list[str]]  # gives a text's terminals in Lark


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class CallFormat:
    """A call is the opening, the tool's name, the middle, and its arguments in JSON."""

    opening: str
    middle: str

    @staticmethod
    def of(template: ChatTemplate) -> "CallFormat | None":
        """It has the template write a reply with a call and one without, and compares them."""

        def render(**reply: Any) -> str:
            messages = [{"role": "user", "content": "?"}, {"role": "assistant", **reply}]
            return template.render({"messages": messages, "tools": [_TOOL], "add_generation_prompt": False})

        try:
            plain, calling = render(content=_CONTENT), render(content="", tool_calls=[_CALL])
        except InputError:
            return None
        call = calling[len(os.path.commonprefix([plain, calling])) :]  # noqa: RUF071, as they are no paths
        found = re.match(rf"(.*?){_NAME}(.*?){_loosely(json.dumps(_ARGUMENTS))}", call, re.DOTALL)
        return CallFormat(found[1].lstrip(), found[2]) if found and found[1].strip() else None

    @property
    def trigger(self) -> str:
        """What shows that a call has begun."""
        return self.opening.split()[0]

    def parse(self, text: str, names: Collection[str]) -> list[ToolCall]:
        heads = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})\s*{_loosely(self.middle)}\s*(?=\{{)")
        calls, position = [], 0
        while head := heads.search(text, position):
            try:
                _, position = json.JSONDecoder().raw_decode(text, head.end())
            except (ValueError, RecursionError):
                break
            calls.append(ToolCall(head[1], text[head.end() : position]))
        return calls

    def call_or(self, answer: str | None, rules: Mapping[str, str], spell: Spelling) -> str:
        """A grammar in Lark for one call, or else for `answer`. `rules` has each tool's arguments."""
        choices = [f"{' '.join(spell(self.opening))} call", *([answer] if answer else [])]
        return f"start: {' | '.join(choices)}\n{self._call(rules, spell)}"

    def text_then_call(self, rules: Mapping[str, str], spell: Spelling) -> str:
        """A grammar for any text, which one call may follow."""
        trigger, rest = spell(self.trigger), spell(self.opening.removeprefix(self.trigger))
        # No text can hold a control token, but it must be told to stop at a plain trigger.
        head = "head[lazy]" if trigger[0].startswith('"') else "head"
        start = f"start: TEXT | head {' '.join([*trigger[1:], *rest])} call"
        return f"{start}\nTEXT: {_ANY_TEXT}\n{head}: TEXT {trigger[0]}\n{self._call(rules, spell)}"

    def _call(self, rules: Mapping[str, str], spell: Spelling) -> str:
        middle = " ".join(spell(self.middle))
        return "call: " + " | ".join(f"{json.dumps(name)} {middle} {rule}" for name, rule in rules.items())


def _loosely(text: str) -> str:
    """A pattern that allows any white space around its punctuation."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


class CallReader:
    """Passes a reply's text on until a call begins, and keeps the rest."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._trigger = StopStrings([form.trigger])
        self._text, self._passed = "", 0

    def add(self, piece: str) -> str:
        self._text += piece
        passing = "" if self._trigger.has_stopped else self._trigger.add(piece)
        self._passed += len(passing)
        return passing

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The calls, or the text that was kept if it is none after all."""
        kept = self._text[self._passed :]
        calls = self._form.parse(kept, self._names) if self._trigger.has_stopped else []
        return "" if calls else kept, calls


def with_parsed_arguments(message: Any) -> Any:
    """OpenAI's clients send an earlier call's arguments as a string of JSON, and templates expect an object."""
    calls = message.get("tool_calls") if isinstance(message, dict) else None
    if not isinstance(calls, list):
        return message
    for call in calls:
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    # Templates ask whether the key is there, and add the content to strings.
    return {**message, "tool_calls": calls or None, "content": message.get("content") or ""}
