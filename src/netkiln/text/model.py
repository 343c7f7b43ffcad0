"""`netkiln.text.load`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import netkiln.api.model
from netkiln.api.hub import local_file
from netkiln.api.model import ArtifactModel, Model
from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, InputError, UnsupportedError
from netkiln.base.extras import missing_extra
from netkiln.base.files import PathLike
from netkiln.base.lazy import cached_property
from netkiln.formats import kiln, texts
from netkiln.text.context import Context
from netkiln.text.encoding import encode
from netkiln.text.generating import Generation, Reply
from netkiln.text.pieces import Detokenizer
from netkiln.text.sampling import Sampling

if TYPE_CHECKING:
    from netkiln.text.templates import ChatTemplate

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_NO_CHECKPOINT = "{} is not from a checkpoint, so it has no tokenizer. Give hf://owner/repo, its folder, or its .kiln."
_USES = {
    "generate": "a language model: use generate or stream",
    "embed": "an encoder: use embed",
    "classify": "a classifier or a cross-encoder: use classify or rerank",
}


class TextModel:
    """What `netkiln.text.load` returns. Threads may share one."""

    def __init__(self, model: Model) -> None:
        from netkiln.text.tokens import Tokens

        self._texts = model.artifact.attachments() if isinstance(model, ArtifactModel) else {}
        if not isinstance(model, ArtifactModel) or texts.SETTINGS not in self._texts:
            raise InputError(_NO_CHECKPOINT.format("the model"))
        self.model: ArtifactModel = model
        self._settings = json.loads(self._texts[texts.SETTINGS])
        if texts.TOKENIZER not in self._texts:
            raise UnsupportedError(f"the model takes tokens but not text: {self._settings.get('no_tokenizer')}")
        self._tokens = Tokens(self._texts.pop(texts.TOKENIZER))

    def generate(self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None, **options: Any) -> str:
        """The reply to a list of messages, or what follows a string.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `frequency_penalty`, `presence_penalty`, `seed` and `stop`. Their defaults are the checkpoint's.
        """
        return "".join(self.stream(prompt, template_variables=template_variables, **options))

    def stream(self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None, **options: Any) -> Reply:
        """Yields `generate`'s text in pieces of whole characters."""
        return self._reply(self._new_context(), prompt, options, template_variables)

    def embed(self, texts: str | Iterable[str], *, prompt_name: str | None = None) -> Array:
        """A row for each text, or one vector for a string. `prompt_name` picks one of the checkpoint's prefixes."""
        self._require("embed")
        prefix = self._prefix(prompt_name)
        rows = self._encode([(prefix + text,) for text in _listed(texts)], "sentence_embedding")
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, documents: Iterable[str]) -> Array:
        """A cross-encoder's score for each document, in their order. The higher, the better it suits the query."""
        self._require("classify")
        if len(self._settings["labels"]) != 1:
            raise InputError(f"the model has {len(self._settings['labels'])} labels and not one score: use classify")
        return self._encode([(query, document) for document in _listed(documents)], "scores")[:, 0]

    def classify(self, texts: str | Iterable[str]) -> dict[str, float] | list[dict[str, float]]:
        """Each label's probability, for each text or for one string."""
        self._require("classify")
        probabilities = self._probabilities(self._encode([(text,) for text in _listed(texts)], "logits"))
        rows = [dict(zip(self._settings["labels"], row, strict=True)) for row in probabilities.tolist()]
        return rows[0] if isinstance(texts, str) else rows

    def save(self, path: PathLike) -> None:
        """Writes a `.kiln` file, with the tokenizer and the template."""
        self.model.save(path)

    def _require(self, task: str) -> None:
        if self._settings["task"] != task:
            raise InputError(
                f"the model is {_USES.get(self._settings['task'], 'for none of these uses: use nk.compile')}"
            )

    def _prefix(self, prompt_name: object) -> str:
        prompts = self._settings.get("prompts", {})
        name = self._settings.get("default_prompt") if prompt_name is None else prompt_name
        if name is not None and name not in list(prompts):
            raise InputError(f"the model has no prompt named {name!r}. It has: {', '.join(prompts) or 'none'}.")
        return prompts.get(name) or ""

    def _probabilities(self, logits: Array) -> Array:
        are_apart = self._settings["is_multilabel"] or logits.shape[1] == 1
        totals = np.logaddexp(logits, 0) if are_apart else np.logaddexp.reduce(logits, 1, keepdims=True)
        return np.asarray(np.exp(logits - totals))

    def _encode(self, items: Sequence[tuple[str, ...]], output: str) -> Array:
        return encode(self.model, [self._tokens.encode(*item) for item in items], output)

    def _new_context(self) -> Context:
        self._require("generate")
        return Context(self.model)

    def _prompt_tokens(self, prompt: Prompt, variables: Mapping[str, Any] | None = None) -> list[int]:
        if isinstance(prompt, str):
            return list(self._tokens.encode(prompt).ids)
        from netkiln.text.templates import template_variables

        given = template_variables(prompt, variables)
        return self._tokens.of_chat(self._template, given)

    def _reply(
        self, context: Context, prompt: Prompt, options: Mapping[str, Any], variables: Mapping[str, Any] | None = None
    ) -> Reply:
        sampling, tokens = Sampling.of(self._settings["sampling"], options), self._prompt_tokens(prompt, variables)
        decoder = Detokenizer(self._tokens.decode, tokens if isinstance(prompt, str) else ())
        return Reply(context, Generation(tokens, sampling, decoder, self._settings["end_tokens"], context.limit))

    @property
    def _has_template(self) -> bool:
        return texts.CHAT_TEMPLATE in self._texts

    @cached_property
    def _template(self) -> "ChatTemplate":
        if not self._has_template:
            raise InputError("the model has no chat template, so it takes no messages. It can continue a string.")
        from netkiln.text.templates import ChatTemplate

        return ChatTemplate(self._texts[texts.CHAT_TEMPLATE], self._settings["special_tokens"])


def _listed(given: str | Iterable[str]) -> list[str]:
    from netkiln.text.tokens import check_text

    return [
        check_text(each) for each in (given if isinstance(given, Iterable) and not isinstance(given, str) else [given])
    ]


def load(model: PathLike | Model, *, weights: str | None = None, threads: int | None = None) -> TextModel:
    """Opens a `transformers` checkpoint, as "hf://owner/repo" or its folder, or a `.kiln` file that was made of one.

    `weights` and `threads` are as for `nk.compile`. A model that is compiled already, even on a board, also serves.
    """
    path = model if isinstance(model, Model) else local_file(model)
    is_checkpoint = isinstance(path, str | os.PathLike) and os.path.isdir(path)
    if not find_spec("tokenizers") or not find_spec("jinja2"):
        raise missing_extra("checkpoints" if is_checkpoint else "text", "a model that takes text")
    if isinstance(path, Model):
        if weights is not None or threads is not None:
            raise InputError("the model is compiled already, so `weights` and `threads` cannot change it")
        return TextModel(path)
    if is_checkpoint:
        from netkiln.api.compiling import compile

        return TextModel(compile(path, weights=weights, threads=threads))
    if not kiln.is_kiln(path) and Path(path).suffix != ".kiln":
        raise FileError(_NO_CHECKPOINT.format(f"'{model}'"))
    if weights is not None:
        raise InputError(f"'{model}' is compiled already, so `weights` cannot change it. Give the checkpoint.")
    with ThreadPoolExecutor(1) as reader:  # reading releases the GIL, and these imports take as long
        loading = reader.submit(netkiln.api.model.load, path, threads=threads)
        for name in ("tokens", "templates"):
            import_module(f"netkiln.text.{name}")
        return TextModel(loading.result())
