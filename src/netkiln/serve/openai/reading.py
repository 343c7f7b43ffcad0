"""The bodies of OpenAI's requests. These are plain functions of bytes, which raise nothing but `ServeError`."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln.base.dtypes import INT64, Array
from netkiln.serve.http.reading import read_json
from netkiln.serve.messages import ServeError, TextError
from netkiln.serve.protocol.tensors import brief, from_values

MOST_CHOICES = 128
_KINDS = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object", list: "a list"}
_LABELS = ("user", "safety_identifier", "metadata")  # they change no reply
# Not supported, but clients send these values, which ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "store": (False,),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
}
_SAMPLING = (
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "stop", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos"),
)
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass
class Asked:
    model: str | None
    inputs: list[dict[str, Array]]  # of each request
    parameters: dict[str, Any] = field(default_factory=dict)  # of all of them
    form: dict[str, Any] = field(default_factory=dict)  # of the reply
    copies: int = 1  # how many requests in a row share a prompt


class _Body:
    """Whatever is not taken from it is refused."""

    def __init__(self, text: bytes) -> None:
        self._members = {name: value for name, value in read_json(text).items() if value is not None}

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        value = self._members.pop(name, default)
        if kind and value is not None and type(value) is not kind:
            raise TextError(f"{name} must be {_KINDS[kind]}, not {brief(value)}", parameter=name)
        return value

    def require(self, name: str, kind: type | None = None) -> Any:
        if name not in self._members:
            raise TextError(f"{name} is missing", parameter=name, reason="missing_required_parameter")
        return self.take(name, kind)

    def count(self, name: str, default: int | None, most: int) -> int | None:
        value: int | None = self.take(name, int, default)
        if value is not None and not 1 <= value <= most:
            raise TextError(f"{name} must be from 1 to {most}, not {value}", parameter=name)
        return value

    def finish(self) -> None:
        for name, value in self._members.items():
            if name not in _LABELS and value not in _NEUTRAL.get(name, ()):
                raise _unsupported(name[:100])


def _unsupported(name: str, advice: str = "") -> TextError:
    return TextError(f"the parameter '{name}' is not supported{advice}", parameter=name, reason="unsupported_parameter")


def read_chat(text: bytes) -> Asked:
    body = _Body(text)
    messages = [_with_known_role(each) for each in body.require("messages", list)]
    wants_logprobs, top = body.take("logprobs", bool), body.take("top_logprobs", int)
    if top and not wants_logprobs:
        raise TextError("top_logprobs needs logprobs to be true", parameter="top_logprobs")
    options = {
        "max_tokens": body.take("max_completion_tokens", int, body.take("max_tokens", int)),
        "top_logprobs": top or 0 if wants_logprobs else None,
        "template_variables": body.take("chat_template_kwargs", dict),
        **{name: body.take(name) for name in ("tools", "tool_choice", "parallel_tool_calls")},
    }
    return _generating(body, [{"messages": _strings([_as_json(messages)])}], options)


def read_completion(text: bytes) -> Asked:
    body = _Body(text)
    prompts = _prompts(body.require("prompt"))
    echoes, top = body.take("echo", bool, False), body.take("logprobs", int)
    if echoes and top is not None:
        raise _unsupported("echo", " with logprobs, since the model gives none for the prompt")
    options = {"max_tokens": body.take("max_tokens", int, _COMPLETION_TOKENS), "top_logprobs": top}
    return _generating(body, prompts, {**options, "exclude_input_in_output": not echoes})


def read_embeddings(text: bytes) -> Asked:
    body = _Body(text)
    given = body.require("input")
    if type(given) is list and given and type(given[0]) in (int, list):
        # Clients that send tokens have nearly always made them with OpenAI's tokenizer, and not this model's.
        raise _unsupported("input", " as tokens; send text (in LangChain, set check_embedding_ctx_length=False)")
    form = {"encoding": body.take("encoding_format", str, "float"), "dimensions": body.count("dimensions", None, 2**31)}
    if form["encoding"] not in ("float", "base64"):
        raise TextError("encoding_format is float or base64", parameter="encoding_format")
    parameters = {"truncate": body.take("truncate", bool, False), "prompt_name": body.take("prompt_name", str)}
    asked = Asked(body.take("model", str), [{"text_input": _texts("input", given)}], parameters, form)
    body.finish()
    return asked


def read_rerank(text: bytes) -> Asked:
    body = _Body(text)
    documents = [each.get("text") if type(each) is dict else each for each in body.require("documents", list)]
    inputs = {"query": _strings([body.require("query", str)]), "text_input": _texts("documents", documents)}
    form = {"top_n": body.count("top_n", None, 2**31), "documents": body.take("return_documents", bool, True)}
    asked = Asked(body.take("model", str), [inputs], {"truncate": body.take("truncate", bool, True)}, form)
    body.finish()
    return asked


def _generating(body: _Body, prompts: list[dict[str, Array]], options: dict[str, Any]) -> Asked:
    copies, seed = body.count("n", 1, MOST_CHOICES) or 1, body.take("seed", int)
    if copies * len(prompts) > MOST_CHOICES:
        raise TextError(f"the prompts times n may be at most {MOST_CHOICES}", parameter="prompt")
    options |= {name: body.take(name) for name in _SAMPLING}
    options |= {
        "json_schema": _schema(body.take("response_format", dict)),
        "cache_key": body.take("prompt_cache_key", str),
    }
    streams, streaming = body.take("stream", bool, False), body.take("stream_options", dict, {})
    if extra := [name for name, value in streaming.items() if name != "include_usage" and value]:
        raise _unsupported(f"stream_options.{extra[0][:100]}")
    shared = _strings([_as_json({name: value for name, value in options.items() if value is not None})])
    inputs = [{**prompt, "sampling_parameters": shared} for prompt in prompts for _ in range(copies)]
    form = {"streams": streams, "usage": bool(streaming.get("include_usage")), "seed": seed}
    asked = Asked(body.take("model", str), inputs, {"stream": streams}, form, copies)
    body.finish()
    return asked


def _schema(response_format: Any) -> Any:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    wanted = "text, json_object, or json_schema with a json_schema that has a schema"
    raise TextError(f"the type of response_format must be {wanted}", parameter="response_format")


def _with_known_role(message: Any) -> Any:
    """OpenAI has renamed the role that templates know as system."""
    return {**message, "role": "system"} if type(message) is dict and message.get("role") == "developer" else message


def _prompts(given: Any) -> list[dict[str, Array]]:
    is_one = type(given) is not list or not given or type(given[0]) is int
    prompts = []
    for each in [given] if is_one else given[: MOST_CHOICES + 1]:
        if type(each) is str:
            prompts.append({"text_input": _strings([each])})
        elif type(each) is list and all(type(token) is int for token in each):
            prompts.append({"token_ids": from_values(each, INT64, [len(each)])})
        else:
            raise TextError("prompt must be a string or a list of tokens, or a list of either", parameter="prompt")
    return prompts


def _texts(name: str, given: Any) -> Array:
    texts = [given] if type(given) is str else given
    if type(texts) is not list or not texts or set(map(type, texts)) != {str}:
        raise TextError(f"{name} must hold one string or more", parameter=name)
    return _strings(texts)


def _strings(texts: list[str]) -> Array:
    return np.fromiter((each.encode() for each in texts), object, len(texts))


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise ServeError("the request is nested too deeply") from None
