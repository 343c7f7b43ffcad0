"""The one instance of an encoder or a classifier: a thread that runs the texts of many requests together."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import CancelledError, InputError
from netkiln.serve.backend import Setup
from netkiln.serve.messages import Request, Response
from netkiln.serve.text.exchange import Exchange, decoded, deliver, failure, known_parameters, only_value, option
from netkiln.serve.tidying import tidy_soon
from netkiln.text import TextModel
from netkiln.text.encoding import encode
from netkiln.text.errors import ContextError

MOST_TEXTS = 2**14  # in a request
_ROUND_TOKENS = 2048  # shared among the requests that wait, so that a large one does not hold up the small
_TOKENIZING_THREADS = 2
_CANCELLED = "the request was cancelled"


class _Work:
    """A request's texts, the shortest of which go first."""

    def __init__(self, exchange: Exchange, encodings: list[Any], width: int) -> None:
        self.exchange, self.encodings = exchange, encodings
        self.left = sorted(range(len(encodings)), key=lambda number: -len(encodings[number]))
        self.rows = np.empty((len(encodings), width), np.float32)

    def take(self, tokens: int) -> list[int]:
        """At least one text."""
        taken: list[int] = []
        while self.left and (tokens > 0 or not taken):
            taken.append(self.left.pop())
            tokens -= len(self.encodings[taken[-1]])
        return taken


class Encoder:
    depth = 1024

    def __init__(self, model: TextModel, setup: Setup, loop: asyncio.AbstractEventLoop) -> None:
        self._model, self._loop = model, loop
        [(self._name, self._port)] = setup.complete().outputs.items()
        self._is_embedding = setup.task == "embed"
        self._gives_scores = not self._is_embedding and len(model._settings["labels"]) == 1
        self._source = "sentence_embedding" if self._is_embedding else "scores" if self._gives_scores else "logits"
        self._width = next(int(each.shape[1]) for each in model.model.outputs if each.name == self._source)
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "netkiln-tokenizer")
        self._arrivals: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._waiting: list[_Work] = []
        threading.Thread(target=self._serve, name="netkiln-encoder", daemon=True).start()

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        (request,) = batch
        self._tokenizing.submit(self._tokenize, Exchange(request, done))

    async def stop(self) -> None:
        self._tokenizing.shutdown(wait=False, cancel_futures=True)
        self._arrivals.put(None)

    def _tokenize(self, exchange: Exchange) -> None:
        try:
            self._arrivals.put(_Work(exchange, self._encodings(exchange.request), self._width))
        except Exception as error:
            deliver(self._loop, [(exchange, failure(error))])

    def _encodings(self, request: Request) -> list[Any]:
        model, inputs = self._model, request.inputs
        options = known_parameters(request, ("truncate", "prompt_name"))
        if (count := inputs["text_input"].size) > MOST_TEXTS:
            raise InputError(f"the request has {count} texts, and the limit is {MOST_TEXTS}")
        query = [only_value("query", inputs["query"])] if "query" in inputs else []
        if query and not self._gives_scores:
            raise InputError(f"the model has {self._width} labels and not one score, so it cannot rerank")
        prefix, truncates = model._prefix(options.get("prompt_name")), option(options, "truncate", bool(query))
        encodings = []
        for number, text in enumerate(decoded("text_input", inputs["text_input"].flat)):
            if request.is_cancelled:
                raise CancelledError(_CANCELLED)
            encodings.append(model._tokens.encode(*query, prefix + text))
            if not truncates and (length := model._tokens.length_if_cut(encodings[-1], *query, prefix + text)):
                problem = f"text {number} has {length} tokens, but the model's context is {len(encodings[-1])}"
                raise ContextError(f"{problem}. With the parameter truncate, it is cut")
        return encodings

    def _serve(self) -> None:
        while self._take_arrivals():
            deliver(self._loop, self._round())
        self._waiting.clear()
        del self._model  # whatever still refers to this instance must not keep the weights
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(tidy_soon, self._loop)

    def _take_arrivals(self) -> bool:
        """Waits if there is nothing to do. False means stop."""
        with suppress(queue.Empty):
            while work := self._arrivals.get(block=not self._waiting):
                self._waiting.append(work)
            return False
        return True

    def _round(self) -> list[tuple[Exchange, Response]]:
        cancelled = [work for work in self._waiting if work.exchange.request.is_cancelled]
        ended = dict.fromkeys(cancelled, failure(CancelledError(_CANCELLED)))
        texts: list[tuple[_Work, int]] = []
        left = _ROUND_TOKENS
        for work in self._waiting:
            if work not in ended and left > 0:
                taken = work.take(_ROUND_TOKENS // len(self._waiting))
                texts += [(work, number) for number in taken]
                left -= sum(len(work.encodings[number]) for number in taken)
        try:
            self._run(texts)
        except Exception:  # one request's bad data must not fail the others
            for work in {work for work, _ in texts}:
                try:
                    self._run([each for each in texts if each[0] is work])
                except Exception as error:
                    ended[work] = failure(error)
        ended |= {work: self._response(work) for work in self._waiting if not work.left and work not in ended}
        served = {work for work, _ in texts}
        self._waiting = sorted((work for work in self._waiting if work not in ended), key=served.__contains__)
        return [(work.exchange, response) for work, response in ended.items()]

    def _run(self, texts: list[tuple[_Work, int]]) -> None:
        rows = encode(self._model.model, [work.encodings[number] for work, number in texts], self._source)
        for (work, number), row in zip(texts, rows, strict=True):
            work.rows[number] = row

    def _response(self, work: _Work) -> Response:
        rows: Array = self._model._probabilities(work.rows) if self._source == "logits" else work.rows
        shape = work.exchange.request.inputs["text_input"].shape
        if len(self._port.shape) == len(shape) + 1:
            rows = rows.reshape(*shape, self._width)
        return Response({self._name: rows}, parameters={"prompt_tokens": sum(map(len, work.encodings))})
