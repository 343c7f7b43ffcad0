"""The handlers of the paths under /v1."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from typing import Any

import numpy as np
import orjson

from netkiln.base.dtypes import Array
from netkiln.serve.core import Core
from netkiln.serve.http.aside import read_aside
from netkiln.serve.http.calls import Call, Reply, event, event_stream
from netkiln.serve.http.responses import Responses
from netkiln.serve.messages import Request, Response, Status, TextError
from netkiln.serve.openai import reading
from netkiln.serve.openai.choices import Chat, Choices, Completion
from netkiln.serve.openai.errors import openai_error
from netkiln.serve.openai.reading import Asked
from netkiln.serve.protocol.tensors import brief
from netkiln.serve.served import ServedModel
from netkiln.serve.signature import Port

_ROLES = {"generate": "a language model", "embed": "an embedding model", "classify": "a cross-encoder or a classifier"}
_ROWS_AT_ONCE = 64  # of embeddings, between which the event loop has a turn


class OpenAi:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def models(self, call: Call) -> Reply:
        return _json({"object": "list", "data": [_described(each) for each in self._text_models()]})

    async def model(self, call: Call, name: str) -> Reply:
        return _json(_described(self._find(name)))

    async def chat(self, call: Call) -> Reply:
        return await self._generate(call, reading.read_chat, Chat)

    async def complete(self, call: Call) -> Reply:
        return await self._generate(call, reading.read_completion, Completion)

    async def embed(self, call: Call) -> Reply:
        asked = await read_aside(len(call.body), reading.read_embeddings, call.body)
        model, rows, usage = await self._encode(call, asked, "embed")
        if asked.form["dimensions"] not in (None, rows.shape[1]):
            problem = f"the parameter 'dimensions' is not supported: the model's vectors have {rows.shape[1]}"
            raise TextError(problem, parameter="dimensions", reason="unsupported_parameter")
        entries = []
        for number, row in enumerate(rows):
            vector = base64.b64encode(row.astype("<f4")).decode() if asked.form["encoding"] == "base64" else row
            entries.append(_dumps({"object": "embedding", "index": number, "embedding": vector}))
            if len(entries) % _ROWS_AT_ONCE == 0:
                await asyncio.sleep(0)
        data = orjson.Fragment(b"[" + b",".join(entries) + b"]")
        return _json({"object": "list", "data": data, "model": model, "usage": usage})

    async def rerank(self, call: Call) -> Reply:
        """As in the APIs of Jina and Cohere, the best first."""
        asked = await read_aside(len(call.body), reading.read_rerank, call.body)
        model, rows, usage = await self._encode(call, asked, "classify")
        results = []
        for number in np.argsort(-rows[:, 0], kind="stable")[: asked.form["top_n"]].tolist():
            results.append({"index": number, "relevance_score": float(rows[number, 0])})
            if asked.form["documents"]:
                results[-1]["document"] = {"text": asked.inputs[0]["text_input"][number].decode()}
        return _json({"model": model, "results": results, "usage": usage})

    async def _encode(self, call: Call, asked: Asked, task: str) -> tuple[str, Array, dict[str, Any]]:
        model = self._find(asked.model, task)
        [(_, response)] = await _all_of(self._submit(call, model, asked))
        [rows], tokens = response.outputs.values(), response.parameters["prompt_tokens"]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return asked.model or model.name, rows.reshape(-1, rows.shape[-1]), usage

    async def _generate(self, call: Call, read: Callable[[bytes], Asked], form: type[Choices]) -> Reply:
        asked = await read_aside(len(call.body), read, call.body)
        model = self._find(asked.model, "generate")
        responses, choices = self._submit(call, model, asked), form(asked.model or model.name, asked.copies)
        if not asked.form["streams"]:
            return _json(choices.whole(await _all_of(responses)))
        first = _without_errors(await responses.take())  # only now can an error have a status of its own
        return event_stream(_events(responses, first, choices, asked.form["usage"]))

    def _submit(self, call: Call, model: ServedModel, asked: Asked) -> Responses:
        requests, ports = [], model.signature.inputs
        if len(asked.inputs) > self._core.options.max_generations:
            most = self._core.options.max_generations
            raise TextError(f"the prompts times n may be at most {most}, which --max-generations sets", parameter="n")
        for number, inputs in enumerate(asked.inputs):
            parameters = {name: value for name, value in asked.parameters.items() if value is not None}
            if (seed := asked.form.get("seed")) is not None:
                parameters["seed"] = seed + number % asked.copies
            shaped = {name: _shaped(array, ports.get(name)) for name, array in inputs.items()}
            requests.append(Request(model.name, inputs=shaped, parameters=parameters))
        return call.cleanup.enter_context(closing(Responses(self._core, call, requests)))

    def _text_models(self) -> list[ServedModel]:
        latest = [self._core.catalog.find(name) for name in sorted(self._core.catalog.serving)]
        return [each for each in latest if each.task]

    def _find(self, name: str | None, task: str = "") -> ServedModel:
        """The name may be left out if only one model suits."""
        models = self._text_models()
        suitable = [each for each in models if task in ("", each.task)]
        if name is None and len(suitable) == 1:
            return suitable[0]
        choice = f"This server has {', '.join(each.name for each in suitable) or 'none'} for this."
        if name is None:
            raise TextError(f"model is missing. {choice}", parameter="model", reason="missing_required_parameter")
        own_name = self._core.options.aliases.get(name, name)
        if (found := next((each for each in models if each.name == own_name), None)) is None:
            problem = f"there is no text model {brief(name)}. {choice}"
            raise TextError(problem, Status.NOT_FOUND, parameter="model", reason="model_not_found")
        if found not in suitable:
            raise TextError(f"model {brief(name)} is {_ROLES[found.task]}. {choice}", parameter="model")
        return found


async def _all_of(responses: Responses) -> list[tuple[int, Response]]:
    found = []
    while not responses.is_over:
        found += _without_errors(await responses.take())
    return found


def _without_errors(taken: list[tuple[int, Response]]) -> list[tuple[int, Response]]:
    if error := next((response.error for _, response in taken if response.error), None):
        raise error
    return taken


async def _events(
    responses: Responses, taken: list[tuple[int, Response]], choices: Choices, has_usage: bool
) -> AsyncIterator[bytes]:
    while True:
        events: list[bytes] = []
        for number, response in taken:
            if response.error:
                yield b"".join([*events, event(openai_error(response.error))])
                return
            events += [event(_dumps(each)) for each in choices.chunks(number, response)]
        if responses.is_over:
            break
        yield b"".join(events)
        taken = await responses.take()
    usage = [event(_dumps(choices.usage_chunk()))] if has_usage else []
    yield b"".join([*events, *usage, event(b"[DONE]")])


def _shaped(array: Array, port: Port | None) -> Array:
    """A configuration may give an input more axes. The values go along the last free one."""
    if port is None or len(port.shape) == 1:
        return array
    axis = max((axis for axis, size in enumerate(port.shape) if size == -1), default=0)
    return array.reshape([array.size if each == axis else 1 for each in range(len(port.shape))])


def _described(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.loaded_at, "owned_by": "netkiln"}


def _dumps(document: object) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _json(document: object) -> Reply:
    return Reply(_dumps(document))
