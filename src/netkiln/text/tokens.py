"""A checkpoint's tokenizer, and the tokens of a prompt."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from netkiln.base.errors import FileError, InputError
from netkiln.base.lazy import cached_property

if TYPE_CHECKING:
    from netkiln.text.templates import ChatTemplate

_PRIVATE_USE = range(0xF0000, 0x10FFFE)
_ALWAYS_READ, _CHARACTERS_A_TOKEN = 2**16, 32  # far more than a token has in any real text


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
        self.saved = saved
        try:
            self.tokenizer = Tokenizer.from_str(saved)
        except Exception as error:  # which is all that the library raises
            raise FileError(f"the model's tokenizer cannot be read: {error}") from None

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def encode(self, text: str, *pair: str) -> Any:
        """A text or a pair, with the tokens that the model expects around them."""
        parts = [self._within_reach(check_text(each)) for each in (text, *pair)]
        return self.tokenizer.encode_batch([tuple(parts) if pair else parts[0]])[0]  # `encode` would hold the GIL

    def length_if_cut(self, encoding: Any, *parts: str) -> str:
        """In words, how many tokens the text or pair had before `encode` cut it. Empty if it is whole."""
        reached = [self._within_reach(each) for each in parts]
        if not encoding.overflowing and reached == list(parts):
            return ""
        count = len(self._unlimited.encode_batch([tuple(reached) if len(parts) > 1 else reached[0]])[0])
        return str(count) if reached == list(parts) else f"more than {max(count, len(encoding))}"

    def _within_reach(self, text: str) -> str:
        """The tokenizer would work through all of a huge text before it cut it."""
        if not (limit := self.tokenizer.truncation) or len(text) <= _ALWAYS_READ:
            return text
        most = max(_ALWAYS_READ, limit["max_length"] * _CHARACTERS_A_TOKEN)
        return text[:most] if limit["direction"] == "right" else text[-most:]

    @cached_property
    def _unlimited(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.saved)
        tokenizer.no_truncation()
        return tokenizer

    def of_chat(self, template: "ChatTemplate", variables: Mapping[str, Any]) -> list[int]:
        """Control tokens, such as the end of a turn, come only from the template. In a message they are plain text."""
        given = check_text(json.dumps(variables, ensure_ascii=False))
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in given)
        stand_ins: dict[str, str] = {}

        def stand_in(found: re.Match[str]) -> str:
            return stand_ins.setdefault(found[0], stand_ins.get(found[0]) or next(unused))

        text = template.render(_each_string(variables, lambda each: self._control.sub(stand_in, each)))
        if not stand_ins:
            return _ids(self.tokenizer, text)
        restoring, tokens = {ord(mark): spelled for spelled, mark in stand_ins.items()}, []
        for number, part in enumerate(self._control.split(text)):
            tokenizer = self.tokenizer if number % 2 else self._literal
            tokens += _ids(tokenizer, part.translate(restoring))
        return tokens

    def split_at_added(self, text: str) -> list[str | int]:
        """The plain parts of a text, and between them the tokens that were added to the vocabulary."""
        numbers = {each.content: token for token, each in self.added.items()}
        return [numbers.get(part, part) for part in _any_of(numbers).split(text) if part]

    def decoder_keeping(self, spelled_in: str) -> Callable[[list[int]], str]:
        """Like `decode`, but the control tokens of that text show."""
        hidden = {token for token, each in self.added.items() if each.special and each.content not in spelled_in}
        return lambda tokens: self.tokenizer.decode([each for each in tokens if each not in hidden], False)

    @cached_property
    def added(self) -> dict[int, Any]:
        return dict(self.tokenizer.get_added_tokens_decoder())

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return _any_of(each.content for each in self.added.values() if each.special)

    @cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.saved)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _each_string(item: Any, change: Callable[[str], str]) -> Any:
    if isinstance(item, dict):
        return {change(key): _each_string(value, change) for key, value in item.items()}
    if isinstance(item, list):
        return [_each_string(each, change) for each in item]
    return change(item) if isinstance(item, str) else item
