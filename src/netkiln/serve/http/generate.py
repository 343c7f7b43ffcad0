"""Triton's generate extension: a request and its responses as flat JSON objects."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from netkiln.base.dtypes import Array
from netkiln.serve.core import Core
from netkiln.serve.http.aside import read_aside
from netkiln.serve.http.calls import Call, Reply, error_body, event, event_stream
from netkiln.serve.http.reading import flat_values, member, read_json
from netkiln.serve.http.responses import Responses
from netkiln.serve.http.writing import AT_ONCE_BYTES, dumps, json_values, values_in_pieces
from netkiln.serve.memory import size_of
from netkiln.serve.messages import Request, Response, ServeError
from netkiln.serve.protocol.parameters import RESERVED, set_parameters
from netkiln.serve.protocol.tensors import brief, from_values
from netkiln.serve.signature import Port, Signature


async def generate(core: Core, call: Call, name: str, version: str) -> Reply:
    request = await _read(core, call, name, version, streams=False)
    with closing(Responses(core, call, [request])) as responses:
        found: list[Response] = []
        while not responses.is_over and len(found) < 2:
            found += [each for _, each in await responses.take() if each.error or not each.is_empty]
    if error := next((each.error for each in found if each.error), None):
        raise error
    if len(found) != 1:
        raise ServeError(f"generate expects one response, but model '{name}' gave another number; use generate_stream")
    if sum(each.nbytes for each in found[0].outputs.values()) > AT_ONCE_BYTES:
        return Reply(await asyncio.to_thread(_written, request, found[0]))
    return Reply(_written(request, found[0]))


async def generate_stream(core: Core, call: Call, name: str, version: str) -> Reply:
    request = await _read(core, call, name, version, streams=True)
    responses = call.cleanup.enter_context(closing(Responses(core, call, [request])))
    taken = await responses.take()
    if taken[0][1].error:  # only now can it have a status of its own
        raise taken[0][1].error

    async def events(taken: list[tuple[int, Response]]) -> AsyncIterator[bytes]:
        while True:
            yield b"".join(_event(request, each) for _, each in taken if each.error or not each.is_empty)
            if responses.is_over:
                return
            taken = await responses.take()

    return event_stream(events(taken))


async def _read(core: Core, call: Call, name: str, version: str, streams: bool) -> Request:
    model = core.catalog.find(name, version)
    is_generator = model.task == "generate"
    request = await read_aside(len(call.body), read_generate, call.body, model.signature, is_generator)
    request.version = version
    if is_generator:
        request.parameters.setdefault("stream", streams)
        if not streams:
            request.parameters["stream"] = False
            request.inputs.pop("stream", None)
    return request


def read_generate(body: bytes, signature: Signature, is_generator: bool) -> Request:
    """A member that is named as an input is that input. Any other is a parameter."""
    document = read_json(body)
    request = Request(signature.model, id=member(document, "id", str, ""))
    nested = {} if "parameters" in signature.inputs else member(document, "parameters", dict, {})
    members = {**document, **nested}
    for name in {"id", "parameters"} - signature.inputs.keys():
        members.pop(name, None)
    if is_generator:
        members = _with_json_as_text(members, signature)
    set_parameters(request, {name: value for name, value in members.items() if name not in signature.inputs})
    for name, value in members.items():
        if name in signature.inputs and value is not None:
            try:
                request.inputs[name] = _tensor(value, signature.inputs[name])
            except ServeError as error:
                raise ServeError(f"input {brief(name)}: {error}") from None
    return request


def _with_json_as_text(members: dict[str, Any], signature: Signature) -> dict[str, Any]:
    """A language model also takes messages, and options such as a list of stop strings, as they are."""
    others = {name: value for name, value in members.items() if name not in signature.inputs and name not in RESERVED}
    if nested := {name: value for name, value in others.items() if isinstance(value, list | dict)}:
        given = members.get("sampling_parameters") or {}
        given = (
            read_json(given.encode()) if isinstance(given, str) else member(members, "sampling_parameters", dict, {})
        )
        members = {name: members[name] for name in members if name not in nested} | {
            "sampling_parameters": given | nested
        }
    as_text = {name: json.dumps(members[name]) for name in ("messages", "sampling_parameters") if name in members}
    return members | {name: text for name, text in as_text.items() if isinstance(members[name], list | dict)}


def _tensor(value: Any, port: Port) -> Array:
    """The last free size takes what the fixed ones leave, and any other is 1."""
    values = flat_values(value if type(value) is list else [value], port.dtype)
    shape = [abs(size) for size in port.shape]
    if -1 in port.shape:
        last = max(axis for axis, size in enumerate(port.shape) if size == -1)
        shape[last] = len(values) // max(math.prod(shape), 1)
    return from_values(values, port.dtype, shape)


def _written(request: Request, response: Response) -> bytes:
    document: dict[str, Any] = {"id": request.id} if request.id else {}
    document |= {"model_name": request.model, "model_version": request.version, **response.parameters}
    pieces = [dumps(document)[:-1]]
    for name, array in response.outputs.items():
        values = (
            values_in_pieces(name, array) if size_of(array) > AT_ONCE_BYTES else [dumps(json_values(name, array))[1:-1]]
        )
        pieces += [b",", dumps(name), b":", *(values if array.size == 1 else [b"[", *values, b"]"])]
    return b"".join([*pieces, b"}"])


def _event(request: Request, response: Response) -> bytes:
    try:
        return event(error_body(response.error) if response.error else _written(request, response))
    except (ServeError, MemoryError) as error:
        return event(error_body(error))
