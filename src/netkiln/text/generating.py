"""Steps a decoder through a prompt and its reply."""

import time
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from netkiln.api.model import ArtifactModel
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.formats.kiln import TOKENS
from netkiln.text.pieces import Detokenizer, StopStrings
from netkiln.text.sampling import Sampler, Sampling

_PROMPT_PIECE = 512  # tokens in a call, which bounds its working memory


class Context:
    """A session, and the tokens in it. A prompt that starts as they do is read only from where it differs."""

    def __init__(self, model: ArtifactModel) -> None:
        self.limit = model.artifact.manifest.context
        self._session, self._tokens = model.session(), list[int]()
        self._can_cut_back = all(each.update == "appends" for each in model.artifact.manifest.state)
        self._is_in_step = True  # with the tokens; Ctrl-C can come between the two

    def read(self, prompt: Sequence[int]) -> Array:
        """Makes the prompt all that it holds, and gives the last token's logits."""
        pairs = enumerate(zip(self._tokens, prompt[:-1], strict=False))
        kept = next((at for at, (old, new) in pairs if old != new), min(len(self._tokens), len(prompt) - 1))
        if self._can_cut_back:
            self._session.truncate(kept)
        elif kept < len(self._tokens) or not self._is_in_step:
            kept = 0
            self._session.reset()
        del self._tokens[kept:]
        for start in range(kept, len(prompt), _PROMPT_PIECE):
            logits = self.append(prompt[start : start + _PROMPT_PIECE])
        return logits

    def append(self, tokens: Sequence[int]) -> Array:
        self._is_in_step = False
        logits: Array = self._session.run({TOKENS: np.array([tokens], np.int64)})["logits"][0, -1]
        self._tokens += tokens
        self._is_in_step = True
        return logits


class Reply(Iterator[str]):
    """Its pieces of text, each computed when it is asked for."""

    def __init__(
        self, context: Context, prompt: Sequence[int], options: Sampling, decoder: Detokenizer, ends: Collection[int]
    ) -> None:
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) > context.limit:
            raise InputError(f"the prompt has {len(prompt):,} tokens, but the model's context is {context.limit:,}")
        self.prompt_tokens, self.tokens = len(prompt), list[int]()
        self.finish_reason: str | None = None  # "stop", or "length" at `max_tokens` or the end of the context
        self._times: list[float] = []
        self._pieces = filter(None, self._generate(context, prompt, options, decoder, ends))

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def tokens_per_second(self) -> float:
        """After the first."""
        return (len(self._times) - 1) / (self._times[-1] - self._times[0]) if len(self._times) > 1 else 0.0

    def _generate(
        self, context: Context, prompt: Sequence[int], options: Sampling, decoder: Detokenizer, ends: Collection[int]
    ) -> Iterator[str]:
        sampler, stops, room = Sampler(options, prompt), StopStrings(options.stop), context.limit + 1 - len(prompt)
        for _ in range(room if options.max_tokens is None else min(options.max_tokens, room)):
            token = sampler.choose(context.append(self.tokens[-1:]) if self.tokens else context.read(prompt))
            self.tokens.append(token)
            self._times.append(time.perf_counter())
            if token not in ends:
                yield stops.add(decoder.add(token))
            if token in ends or stops.has_stopped:
                self.finish_reason = "stop"
                break
        self.finish_reason = self.finish_reason or "length"
        yield stops.held
