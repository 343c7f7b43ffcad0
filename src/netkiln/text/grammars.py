"""Constrained decoding, by llguidance: a reply that must be JSON, or a call of a tool."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.text.errors import OptionError

# Given free white space, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """In llguidance's form of Lark."""
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


class Vocabulary:
    """The bytes of each token."""

    def __init__(self, tokenizer_json: str, size: int, ends: Collection[int]) -> None:
        try:
            self.tokenizer = LLTokenizer(tokenizer_json, n_vocab=size, eos_token=list(ends) or None)
        except ValueError as error:
            raise InputError(f"schemas, tools and log-probabilities do not work with this tokenizer: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token])

    def terminal(self, token: int) -> str:
        """In Lark, where no string matches a control token."""
        return f"<[{token}]>" if self.tokenizer.is_special_token(token) else json.dumps(self.bytes_of(token).decode())


class Grammar:
    """Follows one reply. Errors name the `option` that it came from."""

    def __init__(self, vocabulary: Vocabulary, lark: str, option: str) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        self._option = option
        self._check()

    def mask(self, logits: Array) -> Array:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        return np.where(allowed, logits, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise OptionError(self._option, f"the JSON schema cannot be followed: {reason}")
