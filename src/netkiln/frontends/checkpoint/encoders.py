"""Models that see their whole input at once: encoders, cross-encoders and classifiers."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, INT64
from netkiln.base.errors import UnsupportedError
from netkiln.frontends.checkpoint.attachments import positions_of
from netkiln.frontends.checkpoint.exporting import Example, Exported
from netkiln.frontends.checkpoint.loading import Checkpoint
from netkiln.frontends.checkpoint.pooling import cross_encoder_scores, sentence_embedding
from netkiln.ir import Graph, Needs

_RESULTS = ("logits", "start_logits", "end_logits", "last_hidden_state")
_EXAMPLE_BATCH, _EXAMPLE_TOKENS = 3, 11
_USUAL_SIDE = 224
_TOO_LONG = "{0} tokens do not fit the model's context of {1}"


class _Encoder(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        results = self.model(**dict(zip(self.names, inputs, strict=True)), return_dict=True)
        return {name: results[name] for name in _RESULTS if name in results}


def import_encoder(checkpoint: Checkpoint, tokenizer: Any) -> Graph:
    model, needs = checkpoint.module, Needs()
    model.config.use_cache = False
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise UnsupportedError(f"{type(model).__name__} takes {model.main_input_name}, but not tokens or pictures")
    is_text = model.main_input_name == "input_ids"
    inputs = _text_inputs(checkpoint, tokenizer) if is_text else _picture_inputs(checkpoint)
    values = {str(each.value.name): each.value for each in inputs}
    outputs, requirements = Exported(checkpoint, _Encoder(model, list(values)), inputs).translate()
    if is_text and (context := positions_of(checkpoint)):
        tokens = values["input_ids"].shape[1]
        needs.nonnegative(context - tokens, _TOO_LONG, tokens, context)
    if checkpoint.task == "classify":
        outputs["scores"] = cross_encoder_scores(checkpoint, outputs["logits"])
    elif checkpoint.task == "embed" and is_text:
        embedding = sentence_embedding(checkpoint, outputs["last_hidden_state"], values["attention_mask"])
        outputs = {"sentence_embedding": embedding, **outputs}
    return Graph(list(values.values()), outputs, _requirements=[*needs.undecided, *requirements])


def _text_inputs(checkpoint: Checkpoint, tokenizer: Any) -> list[Example]:
    """Those that its tokenizer gives."""
    shape, sizes = (_EXAMPLE_BATCH, _EXAMPLE_TOKENS), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    examples = {"input_ids": torch.full(shape, 5), "attention_mask": torch.ones(shape, dtype=torch.int64)}
    examples["attention_mask"][0, -1] = 0
    if isinstance(tokenizer, str):
        has_types = getattr(checkpoint.config, "type_vocab_size", 0) > 1
    else:
        has_types = "token_type_ids" in tokenizer.model_input_names
    if has_types and "token_type_ids" in inspect.signature(checkpoint.module.forward).parameters:
        examples["token_type_ids"] = torch.zeros(shape, dtype=torch.int64)
    return [Example(x, sizes, ops.placeholder(name, ["batch", "tokens"], INT64)) for name, x in examples.items()]


def _picture_inputs(checkpoint: Checkpoint) -> list[Example]:
    side = getattr(checkpoint.config, "image_size", None) or _USUAL_SIDE
    shape = [getattr(checkpoint.config, "num_channels", 3), *([side, side] if isinstance(side, int) else side)]
    value = ops.placeholder("pixel_values", ["batch", *shape], FLOAT32)
    return [Example(torch.zeros(_EXAMPLE_BATCH, *shape), {0: Dim.DYNAMIC}, value)]
