"""Chat templates. One is a stranger's code, so it runs in Jinja's sandbox, and a user's text is only ever its data."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from netkiln.base.errors import Error, InputError, ModelError

_FORM = "a prompt is a string, or a list of messages such as [{'role': 'user', 'content': 'Hello'}]"


class _Generation(Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self._variables = {**special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            self._template = sandbox.from_string(source)
        except TemplateError as error:
            raise ModelError(f"the model's chat template is not valid Jinja: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables})
        except Error:
            raise
        except Exception as error:  # a template can raise what its operators can
            raise InputError(f"the chat template fails on these messages: {error}") from None


def template_variables(messages: object, more: Mapping[str, Any] | None) -> dict[str, Any]:
    """As plain JSON, since an object's methods would be within a template's reach."""
    if not isinstance(messages, Sequence) or not messages or not all(isinstance(each, Mapping) for each in messages):
        raise InputError(_FORM)
    try:
        given = {**(more or {}), "messages": [_plain_message(each) for each in messages]}
        return dict(json.loads(json.dumps(given)))
    except (TypeError, ValueError) as error:
        raise InputError(f"messages and template variables must be what JSON can hold: {error}") from None


def _plain_message(message: Mapping[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise InputError("a message's parts must be text, as in {'type': 'text', 'text': 'Hello'}")
        content = "".join(part["text"] for part in content)
    if not isinstance(message.get("role"), str) or not (isinstance(content, str) or message.get("tool_calls")):
        raise InputError(f"each message needs a 'role' and a 'content' that are strings: {_FORM}")
    return {name: value for name, value in {**message, "content": content}.items() if value is not None}
