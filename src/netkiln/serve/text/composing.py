"""Turns a request to a language model into a job for the batcher."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from netkiln.base.errors import InputError
from netkiln.base.lazy import cached_property
from netkiln.serve.messages import Request
from netkiln.serve.text.exchange import check_names, known_parameters, only_value, option
from netkiln.text import TextModel
from netkiln.text.batching import Job
from netkiln.text.errors import ContextError, OptionError
from netkiln.text.generating import Generation
from netkiln.text.grammars import Grammar, Vocabulary, json_rule
from netkiln.text.pieces import Detokenizer
from netkiln.text.sampling import Sampling
from netkiln.text.tools import CallFormat, CallReader, with_parsed_arguments

MOST_TOP_LOGPROBS = 20
_MOST_STOP_CHARACTERS = 2**12  # in all. They are searched for at every step, while the other replies wait
_ALWAYS_READ_BYTES, _BYTES_A_TOKEN = 2**20, 64  # a prompt past both is refused unread
_PROMPTS = ("text_input", "messages", "token_ids")
_SAMPLING = tuple(each.name for each in fields(Sampling))
_OPTIONS = (
    *_SAMPLING,
    *("stream", "exclude_input_in_output", "ignore_eos", "logit_bias", "top_logprobs", "json_schema"),
    *("tools", "tool_choice", "parallel_tool_calls", "template_variables", "cache_key"),
)
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass
class Order:
    job: Job
    streams: bool
    echo: str  # what comes before the reply's own text
    calls: CallReader | None
    allows_many_calls: bool


class Composer:
    """Threads may share one."""

    def __init__(self, model: TextModel, limit: int, is_decoupled: bool) -> None:
        self._model, self._tokens, self._limit, self._is_decoupled = model, model._tokens, limit, is_decoupled
        self._vocabulary_size = int(model.model.outputs[0].shape[-1])
        with suppress(InputError):  # it holds the GIL for a while, which would stall the streams later
            _ = self.vocabulary

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = max(self._vocabulary_size, self._tokens.tokenizer.get_vocab_size())
        return Vocabulary(self._tokens.saved, size, self._model._settings["end_tokens"])

    def compose(self, request: Request) -> Order:
        self._check_size(request)
        options = _options_of(request)
        tools = _tools(options)
        form = self._call_format if tools else None
        prompt, text = self._prompt(request, options)
        sampling = Sampling.of(self._model._settings["sampling"], {name: options.get(name) for name in _SAMPLING})
        if sum(map(len, sampling.stop)) > _MOST_STOP_CHARACTERS:
            raise OptionError("stop", f"the stop strings may have {_MOST_STOP_CHARACTERS:,} characters in all")
        decode = self._tokens.decoder_keeping(form.opening + form.middle) if form else self._tokens.decode
        generation = Generation(
            prompt,
            sampling,
            decoder=Detokenizer(decode, () if text is None else prompt),
            ends=() if option(options, "ignore_eos", False) else self._model._settings["end_tokens"],
            limit=self._limit,
            constraint=self._grammar(options, tools),
            logit_bias=self._logit_bias(options),
            top_logprobs=self._top_logprobs(options),
        )
        job = Job(generation, option(options, "cache_key", ""), lambda: request.is_cancelled, request.is_unread)
        return Order(
            job,
            streams=request.is_stream and option(options, "stream", self._is_decoupled),
            echo="" if option(options, "exclude_input_in_output", True) else text or "",
            calls=CallReader(form, tools.keys()) if form else None,
            allows_many_calls=option(options, "parallel_tool_calls", True),
        )

    def _check_size(self, request: Request) -> None:
        arrays = request.inputs.values()
        nbytes = sum(sum(map(len, each.flat)) if each.dtype.hasobject else each.nbytes for each in arrays)
        if nbytes > max(_ALWAYS_READ_BYTES, _BYTES_A_TOKEN * self._limit):
            raise ContextError(f"the prompt has {nbytes} bytes, but the model's context is {self._limit} tokens")

    def _prompt(self, request: Request, options: dict[str, Any]) -> tuple[list[int], str | None]:
        """Its tokens, and its text unless it is a conversation."""
        given = [name for name in _PROMPTS if name in request.inputs]
        if len(given) != 1:
            raise InputError(f"give one of {', '.join(_PROMPTS)}")
        name, array, text = given[0], request.inputs[given[0]], None
        if name != "messages" and (extra := [each for each in ("tools", "template_variables") if options.get(each)]):
            raise OptionError(extra[0], f"{extra[0]} go through the chat template, so they need messages")
        if name == "messages":
            tokens = self._conversation(_parsed(name, only_value(name, array)), options)
        elif name == "text_input":
            tokens = self._model._prompt_tokens(text := only_value(name, array))
        else:
            tokens = array.ravel().tolist()
        self._check_tokens(tokens)
        return tokens, self._tokens.decode(tokens) if name == "token_ids" else text

    def _conversation(self, messages: Any, options: dict[str, Any]) -> list[int]:
        if not isinstance(messages, list):
            raise OptionError("messages", "messages must be a list, such as [{'role': 'user', 'content': 'Hello'}]")
        variables = dict(option(options, "template_variables", {}))
        if options.get("tools") and options.get("tool_choice") != "none":
            variables["tools"] = options["tools"]
        try:
            return self._model._prompt_tokens([with_parsed_arguments(each) for each in messages], variables)
        except RecursionError:
            raise OptionError("messages", "the messages are nested too deeply") from None
        except InputError as error:
            raise OptionError("messages", str(error)) from None

    def _check_tokens(self, tokens: list[int]) -> None:
        """A bad one would fail the step, and so the other callers too."""
        if wrong := [each for each in tokens if not 0 <= each < self._vocabulary_size]:
            raise InputError(f"the model's tokens are 0 to {self._vocabulary_size - 1}, so it has no {wrong[0]}")
        if len(tokens) > self._limit:
            context = self._model.model.artifact.manifest.context
            problem = f"the prompt has {len(tokens)} tokens, but the model's context is {context}"
            if len(tokens) <= context:
                problem = f"the prompt has {len(tokens)} tokens, but --kv-cache-bytes has room for {self._limit}"
            raise ContextError(problem)

    def _logit_bias(self, options: dict[str, Any]) -> dict[int, float]:
        biases = {}
        for token, bias in option(options, "logit_bias", {}).items():
            is_token = re.fullmatch("[0-9]{1,9}", token) and int(token) < self._vocabulary_size
            if not is_token or type(bias) not in (int, float) or not -100 <= bias <= 100:
                wanted = f"tokens from 0 to {self._vocabulary_size - 1} to numbers from -100 to 100"
                raise OptionError("logit_bias", f"logit_bias must map {wanted}")
            biases[int(token)] = float(bias)
        return biases

    def _top_logprobs(self, options: dict[str, Any]) -> int | None:
        if options.get("top_logprobs") is None:
            return None
        if not 0 <= (count := option(options, "top_logprobs", 0)) <= MOST_TOP_LOGPROBS:
            raise OptionError("top_logprobs", f"top_logprobs must be from 0 to {MOST_TOP_LOGPROBS}, not {count}")
        _ = self.vocabulary  # it spells them
        return int(count)

    @cached_property
    def _call_format(self) -> CallFormat:
        if form := self._model._has_template and CallFormat.of(self._model._template):
            return form
        raise OptionError("tools", "tools are not supported: the model's chat template writes no calls with JSON")

    def _grammar(self, options: dict[str, Any], tools: dict[str, dict[str, Any]]) -> Grammar | None:
        schema = options.get("json_schema")
        schema = _parsed("json_schema", schema) if isinstance(schema, str) else schema
        if schema is not None and not isinstance(schema, dict):
            raise OptionError("json_schema", "a JSON schema must be an object")
        answer = None if schema is None else json_rule(schema)
        is_required = options.get("tool_choice") not in (None, "auto")
        if not tools or not (answer or is_required or any(each.get("strict") for each in tools.values())):
            return Grammar(self.vocabulary, f"start: {answer}", "json_schema") if answer else None
        rules = {name: json_rule(each.get("parameters") or _NO_ARGUMENTS) for name, each in tools.items()}
        if answer or is_required:
            lark = self._call_format.call_or(None if is_required else answer, rules, self._spell)
        else:
            lark = self._call_format.text_then_call(rules, self._spell)
        return Grammar(self.vocabulary, lark, "tools")

    def _spell(self, text: str) -> list[str]:
        parts = self._tokens.split_at_added(text)
        return [json.dumps(each) if isinstance(each, str) else self.vocabulary.terminal(each) for each in parts]


def _options_of(request: Request) -> dict[str, Any]:
    options, inputs = known_parameters(request, _OPTIONS), request.inputs
    if "sampling_parameters" in inputs:
        given = _parsed("sampling_parameters", only_value("sampling_parameters", inputs["sampling_parameters"]) or "{}")
        if not isinstance(given, dict):
            raise InputError("sampling_parameters must be a JSON object")
        check_names(given, _OPTIONS)
        options |= given
    return options | {name: only_value(name, inputs[name]) for name in _OPTIONS if name in inputs}


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(name, f"{name} is not valid JSON: {error}") from None


def _tools(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Those that may be called, by name."""
    tools = {}
    for tool in option(options, "tools", []):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name and isinstance(
                function.get("parameters") or {}, dict
            ):
                tools[name] = function
            case _:
                form = "{'type': 'function', 'function': {'name': ..., 'parameters': {...}}}"
                raise OptionError("tools", f"each of the tools must be {form}")
    match options.get("tool_choice"):
        case "none":
            return {}
        case None | "auto":
            return tools
        case "required" if tools:
            return tools
        case {"type": "function", "function": {"name": str(name)}} if name in tools:
            return {name: tools[name]}
    raise OptionError("tool_choice", "tool_choice must be none or auto or, with tools, required or one of them")
