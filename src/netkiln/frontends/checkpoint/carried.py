"""Causal language models with attention of their own, or with recurrent layers: their cache's tensors are the state."""

import copy
from collections.abc import Iterator, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers import cache_utils

from netkiln import ops
from netkiln.base.dtypes import INT64
from netkiln.base.errors import UnsupportedError
from netkiln.frontends.aten.dtypes import from_torch
from netkiln.frontends.checkpoint.exporting import Example, Exported, refusal
from netkiln.frontends.checkpoint.loading import Checkpoint
from netkiln.ir import Graph, Needs, Value, dim
from netkiln.ir.graph import Traits
from netkiln.ops.core import as_value
from netkiln.ops.dynamic import checked

_EXAMPLE_PAST, _EXAMPLE_TOKENS = 13, 7
_GROWING = ("keys", "values")  # along their last axis but one
_TOO_LONG = "{0} tokens do not fit the model's context of {1}"

# The mask keeps to a sliding window, so such a layer can hold every position, and then be cut back.
_LAYERS: dict[type, Any] = {
    cache_utils.DynamicLayer: cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer: cache_utils.DynamicLayer,
    cache_utils.LinearAttentionLayer: cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer: cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: cache_utils.LinearAttentionAndFullAttentionLayer,
}


def _places(cache: Any) -> Iterator[tuple[str, MutableMapping[Any, Any], Any]]:
    """Each tensor's name, and the dict and the key that hold it."""
    for number, layer in enumerate(cache.layers):
        for name, member in vars(layer).items():
            if isinstance(member, Tensor):
                yield f"cache.{number}.{name}", vars(layer), name
            elif isinstance(member, dict):
                tensors = (key for key, each in member.items() if isinstance(each, Tensor))
                yield from ((f"cache.{number}.{name}.{key}", member, key) for key in tensors)


class _Decoder(torch.nn.Module):
    def __init__(self, model: Any, used_cache: Any) -> None:
        super().__init__()
        self.model = model
        self.new_cache = partial(_copy_of, used_cache)  # out of the exporter's sight

    def forward(self, inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
        cache = self.new_cache()
        for (_, holder, key), tensor in zip(_places(cache), inputs[1:], strict=True):
            holder[key] = tensor if key in _GROWING else tensor.clone()  # which the layer changes in place
        logits = self.model(input_ids=inputs[0], cache=cache, use_cache=True, logits_to_keep=1).logits
        return {"logits": logits[:, -1:], **{f"{name}_updated": holder[key] for name, holder, key in _places(cache)}}


def _copy_of(cache: Any) -> Any:
    """It shares only the tensors."""
    return copy.deepcopy(cache, {id(holder[key]): holder[key] for _, holder, key in _places(cache)})


def import_carried(checkpoint: Checkpoint, context: int) -> Graph:
    model, past, needs = checkpoint.module, dim.symbol("past"), Needs()
    cache, ids = _used_cache(model), ops.placeholder("input_ids", [1, "tokens"], INT64)
    # A recurrent layer reads a prompt in Python's loops, which a trace would fix to one length.
    is_recurrent = any("recurrent_states" in name for name, _, _ in _places(cache))
    count, sizes = (1, None) if is_recurrent else (_EXAMPLE_TOKENS, {1: Dim.DYNAMIC})
    inputs = [Example(torch.arange(count)[None], sizes, ids)]
    for name, holder, key in _places(cache):
        tensor, axis = holder[key].contiguous().clone(), holder[key].dim() - 2
        shape = [*tensor.shape[:axis], past, tensor.shape[-1]] if key in _GROWING else tensor.shape
        value = ops.placeholder(name, shape, from_torch(tensor.dtype))
        inputs.append(Example(tensor, {axis: Dim.DYNAMIC} if key in _GROWING else None, value))
    exported, values = Exported(checkpoint, _Decoder(model, cache), inputs), [each.value for each in inputs]
    outputs, requirements = (_token_by_token(exported, *values), []) if is_recurrent else exported.translate()
    needs.at_least(ids.shape[1], 1, "input 'input_ids' is empty")
    if any(key in _GROWING for _, _, key in _places(cache)):
        needs.nonnegative(context - past - ids.shape[1], _TOO_LONG, past + ids.shape[1], context)
    traits = Traits(buffers=tuple(str(each.name) for each in values[1:]), context=context)
    return Graph(values, outputs, _requirements=[*needs.undecided, *requirements], _traits=traits)


def _token_by_token(step: Exported, ids: Value, *state: Value) -> dict[str, Value]:
    first, _ = step.translate([ops.narrow(ids, 1, 0, 1), *state])

    def body(trip: Value, logits: Value, *carried: Value) -> tuple[bool, list[Value], list[Value]]:
        results, requirements = step.translate([ops.take(ids, ops.reshape(trip, [1]), 1), *carried])
        logits, *carried_on = results.values()
        return True, [checked(logits, lambda needs: needs.undecided.extend(requirements)), *carried_on], []

    no_logits = ops.full(first["logits"].shape, 0, first["logits"].dtype)
    last, _ = ops.loop(as_value(ids.shape[1], INT64), [no_logits, *state], body)
    return dict(zip(first, last, strict=True))


def _used_cache(model: Any) -> Any:
    """Only a run shows the tensors' shapes. Its numbers mean nothing, as the module has no weights."""
    try:
        cache = cache_utils.DynamicCache(config=model.config)
        for number, layer in enumerate(cache.layers):
            if type(layer) not in _LAYERS:
                raise UnsupportedError(f"its cache has a layer of the kind {type(layer).__name__}")
            cache.layers[number] = _LAYERS[type(layer)](number_of_states=getattr(layer, "number_of_states", 1))
        with torch.no_grad():
            model(input_ids=torch.arange(_EXAMPLE_PAST)[None], cache=cache, use_cache=True)
        if not any(holder[key].dim() for _, holder, key in _places(cache)):
            raise UnsupportedError("it keeps its past outside transformers' cache")
    except Exception as error:
        raise refusal(model, error) from error
    return cache
