"""From a decoder's logits to a reply's tokens and text."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.text.context import Context
from netkiln.text.errors import ContextError
from netkiln.text.pieces import Detokenizer, StopStrings
from netkiln.text.sampling import Sampler, Sampling


class Constraint(Protocol):
    """Says which tokens may come next."""

    def mask(self, logits: Array) -> Array: ...

    def accept(self, token: int) -> None: ...

    @property
    def is_complete(self) -> bool: ...


class Logprobs(NamedTuple):
    """By the model alone, before any penalty, temperature or constraint."""

    token: int
    value: float
    likeliest: list[tuple[int, float]]


@dataclass(eq=False)
class Generation:
    """One reply, a token at a time. Whoever runs the model hands it the logits."""

    prompt: Sequence[int]
    options: Sampling
    decoder: Detokenizer
    ends: Collection[int]
    limit: int  # of tokens in the model's context
    constraint: Constraint | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None if no log-probabilities are wanted

    def __post_init__(self) -> None:
        if not self.prompt:
            raise InputError("the prompt is empty")
        if len(self.prompt) > self.limit:
            raise ContextError(f"the prompt has {len(self.prompt):,} tokens, but the model's context is {self.limit:,}")
        room, asked = self.limit + 1 - len(self.prompt), self.options.max_tokens
        self._most = room if asked is None else min(asked, room)
        self._sampler, self._stops = Sampler(self.options, self.prompt), StopStrings(self.options.stop)
        self.tokens, self.logprobs = list[int](), list[Logprobs]()
        self.finish_reason = None if self._most else "length"  # or "stop"

    def advance(self, logits: Array) -> str:
        """Chooses a token, and gives the text that is now certain."""
        token = self._sampler.choose(self._steered(logits))
        self.tokens.append(token)
        if token in self.ends:
            self.finish_reason = "stop"
            return self._stops.held
        if self.top_logprobs is not None:
            self.logprobs.append(_logprobs(logits, token, self.top_logprobs))
        if self.constraint:
            self.constraint.accept(token)
        text = self._stops.add(self.decoder.add(token))
        if self._stops.has_stopped or (self.constraint and self.constraint.is_complete):
            self.finish_reason = "stop"
        elif len(self.tokens) == self._most:
            self.finish_reason = "length"
        return text + self._stops.held if self.finish_reason else text

    def _steered(self, logits: Array) -> Array:
        if self.logit_bias:
            logits = logits.copy()
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        return self.constraint.mask(logits) if self.constraint else logits


def _logprobs(logits: Array, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(values, -count)[-count:].tolist() if count else []
    likeliest = sorted(((each, float(values[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return Logprobs(token, float(values[token]), likeliest)


class Reply(Iterator[str]):
    """Its pieces of text, each computed when it is asked for."""

    def __init__(self, context: Context, generation: Generation) -> None:
        self.prompt_tokens, self.tokens = len(generation.prompt), generation.tokens
        self._generation, self._times = generation, list[float]()
        self._pieces = filter(None, self._generate(context, generation))

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def finish_reason(self) -> str | None:
        """At the end, "stop", or "length" at `max_tokens` or the end of the context."""
        return self._generation.finish_reason

    @property
    def tokens_per_second(self) -> float:
        """After the first."""
        return (len(self._times) - 1) / (self._times[-1] - self._times[0]) if len(self._times) > 1 else 0.0

    def _generate(self, context: Context, generation: Generation) -> Iterator[str]:
        while not generation.finish_reason:
            logits = context.append(self.tokens[-1:]) if self.tokens else context.read(generation.prompt)
            self._times.append(time.perf_counter())
            yield generation.advance(logits)
