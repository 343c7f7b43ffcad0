"""Continuous batching (Yu et al., "Orca", 2022) with chunked prefill (Agrawal et al., "Sarathi", 2023).

Each step is one call of the model. It takes a token of every reply that is under way, and a piece of the new prompts.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.api.model import ArtifactModel
from netkiln.base.errors import CancelledError
from netkiln.base.state import PAGE_POSITIONS
from netkiln.text.context import PROMPT_PIECE, CacheSize, Context
from netkiln.text.generating import Generation
from netkiln.text.prefixes import PrefixCache

MOST_RUNNING = 32  # replies in one step. More would slow each, and add little to the total rate
STEP_SECONDS = 0.15  # what a step should take when it reads a prompt
_LEAST_PIECE = 16  # tokens, below which reading the weights takes most of the time
_OLDEST_SHARE = 4  # short prompts go first, but the oldest always gets one in this many tokens


@dataclass(eq=False)
class Job:
    generation: Generation
    cache_key: str = ""  # only jobs with the same key share a prefix
    is_cancelled: Callable[[], bool] = bool
    is_paused: Callable[[], bool] = bool  # while its caller is behind with reading
    cached_tokens: int | None = None  # of the prompt, once it has started

    def __post_init__(self) -> None:
        self.tokens = list(self.generation.prompt)  # and the reply's


Outcome: TypeAlias = tuple[Job, str | Exception]  # a job's new text, or what ended it


class Batcher:
    """Serves one thread. The KV caches, running and idle, stay within `cache_bytes`."""

    def __init__(self, model: ArtifactModel, cache_bytes: int) -> None:
        self._size, self.cache_bytes = CacheSize(model.artifact.manifest), cache_bytes
        self.limit = int(
            min(model.artifact.manifest.context, self._size.tokens_within(cache_bytes))
        )  # of a job's tokens
        self.prefixes = PrefixCache(model, self._size)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Context] = {}  # the oldest first
        self.preemptions = 0
        self._piece = 2 * _LEAST_PIECE

    def step(self) -> list[Outcome]:
        """A job that fails, is cancelled or has its `finish_reason` is forgotten."""
        outcomes = self._drop_unwanted()
        outcomes += self._admit()
        self._keep_within_limit()
        if self.running:
            outcomes += self._run(self._plan())
        return outcomes

    @property
    def running_bytes(self) -> int:
        return sum(self._size.of(context.peak) for context in self.running.values())

    def _drop_unwanted(self) -> list[Outcome]:
        for job in [job for job in self.running if job.is_cancelled() or job.is_paused()]:
            self._retire(job)
            self.waiting.appendleft(job)
        cancelled = [job for job in self.waiting if job.is_cancelled()]
        for job in cancelled:
            self.waiting.remove(job)
        return [(job, CancelledError("the request was cancelled")) for job in cancelled]

    def _admit(self) -> list[Outcome]:
        failures: list[Outcome] = []
        for job in [job for job in self.waiting if not job.is_paused()]:
            room = self.cache_bytes - self._needed_bytes()
            headroom = len(self.running) * self._size.of(PAGE_POSITIONS)  # or it would soon be preempted
            if len(self.running) == MOST_RUNNING or self._size.of(len(job.tokens)) + headroom > room:
                break
            self.waiting.remove(job)
            in_use = [context for other, context in self.running.items() if other.cache_key == job.cache_key]
            try:
                self.running[job] = self.prefixes.context_for(job.tokens, job.cache_key, in_use, room)
            except Exception as error:
                failures.append((job, error))
                continue
            if job.cached_tokens is None:
                job.cached_tokens = len(self.running[job].tokens)
        return failures

    def _keep_within_limit(self) -> None:
        """The youngest jobs give up their caches, and read their tokens again later."""
        while (needed := self._needed_bytes()) > self.cache_bytes:
            self.waiting.appendleft(self.running.popitem()[0])
            self.preemptions += 1
        self.prefixes.shrink_to(self.cache_bytes - needed)

    def _needed_bytes(self) -> int:
        """By the running jobs, once they have read all their tokens."""
        return sum(self._size.of(max(len(job.tokens), context.peak)) for job, context in self.running.items())

    def _plan(self) -> dict[Job, int]:
        """How many tokens each job reads."""
        unread = {job: len(job.tokens) - len(context.tokens) for job, context in self.running.items()}
        counts = {job: 1 for job in unread if unread[job] == 1}
        if prompts := [job for job in unread if job not in counts]:
            counts[prompts[0]] = min(unread[prompts[0]], self._piece // _OLDEST_SHARE)
            left = self._piece - counts[prompts[0]]
            for job in sorted(prompts, key=unread.__getitem__):
                if more := min(unread[job] - counts.get(job, 0), left):
                    counts[job], left = counts.get(job, 0) + more, left - more
        return counts

    def _run(self, counts: dict[Job, int]) -> list[Outcome]:
        contexts, began = [self.running[job] for job in counts], time.perf_counter()
        pieces = [job.tokens[len(each.tokens) :][: counts[job]] for job, each in zip(counts, contexts, strict=True)]
        try:
            logits = Context.append_to_each(contexts, pieces)
        except Exception as error:
            for job in counts:
                del self.running[job]
            return [(job, error) for job in counts]
        self._pace(sum(counts.values()), time.perf_counter() - began)
        outcomes: list[Outcome] = []
        for job, context, row in zip(counts, contexts, logits, strict=True):
            if len(context.tokens) < len(job.tokens):
                continue
            try:
                outcomes.append((job, job.generation.advance(row)))
            except Exception as error:
                outcomes.append((job, error))
                del self.running[job]
                continue
            job.tokens.append(job.generation.tokens[-1])
            if job.generation.finish_reason:
                self._retire(job)
        return outcomes

    def _pace(self, tokens: int, seconds: float) -> None:
        """Sizes the next piece by this step. It grows slowly, since tokens late in a long prompt cost more."""
        if tokens >= self._piece:
            self._piece = max(_LEAST_PIECE, min(int(tokens * STEP_SECONDS / seconds), 2 * self._piece, PROMPT_PIECE))

    def _retire(self, job: Job) -> None:
        self.prefixes.keep(self.running.pop(job), job.cache_key)
