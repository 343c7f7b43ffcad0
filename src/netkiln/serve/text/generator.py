"""A language model's one instance: a thread that steps all the replies together."""

import asyncio
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from netkiln.base import system
from netkiln.base.errors import CancelledError
from netkiln.serve.backend import Setup
from netkiln.serve.messages import Parameters, Request, Response
from netkiln.serve.options import Options
from netkiln.serve.statistics import GenerationFigures
from netkiln.serve.text.composing import Composer, Order
from netkiln.serve.text.exchange import Exchange, deliver, failure
from netkiln.serve.tidying import tidy_soon
from netkiln.text import TextModel
from netkiln.text.batching import Batcher, Job
from netkiln.text.generating import Logprobs

_COMPOSING_THREADS = 2  # so that one long prompt or large schema does not hold up the rest
_PAUSED_SECONDS = 0.02  # between looks at replies whose callers are all behind with reading
_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity
_MEMORY_SHARE = 4  # by default the KV cache may take one part in this many of the machine's memory


class Generator:
    def __init__(self, model: TextModel, setup: Setup, options: Options, loop: asyncio.AbstractEventLoop) -> None:
        self.depth, self._loop = options.max_generations, loop
        self._batcher = Batcher(model.model, options.kv_cache_bytes or system.memory_bytes() // _MEMORY_SHARE)
        self._composer = Composer(model, self._batcher.limit, setup.config.model_transaction_policy.decoupled)
        self._figures = setup.statistics.generation = GenerationFigures(cache_limit=self._batcher.cache_bytes)
        port = setup.complete().outputs["text_output"]
        self._shape = [1] * len(port.shape if port.reshape is None else port.reshape)
        self._composing = ThreadPoolExecutor(_COMPOSING_THREADS, "netkiln-prompts")
        self._arrivals: queue.SimpleQueue[_Answer | None] = queue.SimpleQueue()
        self._answers: dict[Job, _Answer] = {}
        threading.Thread(target=self._serve, name="netkiln-generator", daemon=True).start()

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        (request,) = batch
        self._composing.submit(self._compose, Exchange(request, done))

    async def stop(self) -> None:
        self._composing.shutdown(wait=False, cancel_futures=True)
        self._arrivals.put(None)

    def _compose(self, exchange: Exchange) -> None:
        try:
            if exchange.request.is_cancelled:
                raise CancelledError("the request was cancelled")
            composer = self._composer
            self._arrivals.put(_Answer(exchange, composer.compose(exchange.request), composer, self._shape))
        except Exception as error:
            deliver(self._loop, [(exchange, failure(error))])

    def _serve(self) -> None:
        while self._take_arrivals():
            deliver(self._loop, self._step())
        self._answers.clear()
        del self._batcher, self._composer  # whatever still refers to this instance must not keep the weights
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(tidy_soon, self._loop)

    def _take_arrivals(self) -> bool:
        """Waits if there is nothing to do. False means stop."""
        batcher = self._batcher
        is_idle = not batcher.running and all(job.is_paused() for job in batcher.waiting)
        with suppress(queue.Empty):
            while answer := self._arrivals.get(is_idle, _PAUSED_SECONDS if batcher.waiting else None):
                job, is_idle = answer.order.job, False
                if job.generation.finish_reason:  # it wants no tokens
                    deliver(self._loop, [(answer.exchange, answer.finish(""))])
                else:
                    self._answers[job] = answer
                    batcher.waiting.append(job)
            return False
        return True

    def _step(self) -> list[tuple[Exchange, Response]]:
        responses, batcher, figures, tokens = [], self._batcher, self._figures, 0
        for job, outcome in batcher.step():
            answer = self._answers[job]
            if isinstance(outcome, str):
                tokens += 1
                if len(job.generation.tokens) == 1:
                    seconds = (time.monotonic_ns() - answer.exchange.began_ns) / 1e9
                    figures.add_prompt(len(job.generation.prompt), job.cached_tokens or 0, seconds)
                response = answer.finish(outcome) if job.generation.finish_reason else answer.add(outcome)
            else:
                response = failure(outcome)
            if response:
                responses.append((answer.exchange, response))
                if response.final:
                    del self._answers[job]
        figures.add_tokens(tokens)
        figures.running, figures.waiting = len(batcher.running), len(batcher.waiting)
        figures.running_bytes, figures.idle_bytes = batcher.running_bytes, batcher.prefixes.nbytes
        figures.preemptions = batcher.preemptions
        return responses


class _Answer:
    """Makes responses of one reply's text."""

    def __init__(self, exchange: Exchange, order: Order, composer: Composer, shape: list[int]) -> None:
        self.exchange, self.order, self._composer, self._shape = exchange, order, composer, shape
        self._unsent, self._generation = order.echo, order.job.generation

    def add(self, text: str) -> Response | None:
        self._take(text)
        return self._response({}, final=False) if self.order.streams and self._unsent else None

    def finish(self, text: str) -> Response:
        self._take(text)
        generation = self._generation
        parameters: Parameters = {
            "finish_reason": generation.finish_reason or "",
            "prompt_tokens": len(generation.prompt),
            "cached_tokens": self.order.job.cached_tokens or 0,
            "completion_tokens": len(generation.tokens),
        }
        if self.order.calls:
            rest, calls = self.order.calls.finish()
            self._unsent += rest
            if calls := calls if self.order.allows_many_calls else calls[:1]:
                parameters["tool_calls"] = json.dumps([each._asdict() for each in calls])
        return self._response(parameters, final=True)

    def _take(self, text: str) -> None:
        self._unsent += self.order.calls.add(text) if self.order.calls else text

    def _response(self, parameters: Parameters, final: bool) -> Response:
        text = np.array([self._unsent.encode()], object).reshape(self._shape)
        self._unsent = ""
        if self._generation.top_logprobs is not None:
            parameters["logprobs"] = json.dumps([self._described(each) for each in self._generation.logprobs])
            self._generation.logprobs.clear()
        return Response({"text_output": text}, parameters=parameters, final=final)

    def _described(self, logprobs: Logprobs) -> dict[str, Any]:
        """As in OpenAI's chat API."""
        likeliest = [self._entry(*each) for each in logprobs.likeliest]
        return {**self._entry(logprobs.token, logprobs.value), "top_logprobs": likeliest}

    def _entry(self, token: int, value: float) -> dict[str, Any]:
        data = self._composer.vocabulary.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": max(value, _LEAST_LOGPROB), "bytes": list(data)}
