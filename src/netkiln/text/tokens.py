"""A checkpoint's tokenizer, and the tokens of a prompt."""

import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from netkiln.base.errors import FileError, InputError
from netkiln.base.lazy import cached_property

if TYPE_CHECKING:
    from netkiln.text.templates import ChatTemplate

_PRIVATE_USE = range(0xF0000, 0x10FFFE)


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"a text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: it has {text[error.start]!a} at {error.start}") from None
    return text


class Tokens:
    def __init__(self, saved: str) -> None:
        self._saved = saved
        try:
            self.tokenizer = Tokenizer.from_str(saved)
        except Exception as error:  # which is all that the library raises
            raise FileError(f"the model's tokenizer cannot be read: {error}") from None

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def encode(self, text: str, *pair: str) -> Any:
        """A text or a pair, with the tokens that the model expects around them."""
        return self.tokenizer.encode(check_text(text), check_text(pair[0]) if pair else None)

    def of_chat(self, template: "ChatTemplate", variables: Mapping[str, Any]) -> list[int]:
        """Control tokens, such as the end of a turn, come only from the template. In a message they are plain text."""
        given = check_text(json.dumps(variables, ensure_ascii=False))
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in given)
        stand_ins: dict[str, str] = {}

        def stand_in(found: re.Match[str]) -> str:
            return stand_ins.setdefault(found[0], stand_ins.get(found[0]) or next(unused))

        text = template.render(_each_string(variables, lambda each: self._control.sub(stand_in, each)))
        if not stand_ins:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        restoring, tokens = {ord(mark): spelled for spelled, mark in stand_ins.items()}, []
        for number, part in enumerate(self._control.split(text)):
            tokenizer = self.tokenizer if number % 2 else self._literal
            tokens += tokenizer.encode(part.translate(restoring), add_special_tokens=False).ids
        return tokens

    @cached_property
    def _control(self) -> re.Pattern[str]:
        added = self.tokenizer.get_added_tokens_decoder().values()
        spellings = sorted((each.content for each in added if each.special), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._saved)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _each_string(item: Any, change: Callable[[str], str]) -> Any:
    if isinstance(item, dict):
        return {change(key): _each_string(value, change) for key, value in item.items()}
    if isinstance(item, list):
        return [_each_string(each, change) for each in item]
    return change(item) if isinstance(item, str) else item
