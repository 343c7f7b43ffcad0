"""The modules that sentence-transformers runs after a transformer, as part of the graph."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from netkiln import ops
from netkiln.base.dtypes import FLOAT32, INT64
from netkiln.base.errors import UnsupportedError
from netkiln.frontends.checkpoint.loading import Checkpoint, array_of, explaining, read_json
from netkiln.ir import Value

# The earlier form of a configuration has a flag for each. Their results are joined in this order.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "Identity": lambda x: x,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "ReLU": ops.relu,
    "GELU": ops.gelu,
}


def sentence_embedding(checkpoint: Checkpoint, states: Value, mask: Value) -> Value:
    """A checkpoint that has no pooling takes the mean, as in sentence-transformers."""
    stages = checkpoint.stages
    if not stages or stages[0][0] != "Pooling":
        return _run_stages(stages, _pooled("mean", states, mask))
    with explaining(f"cannot read the pooling in '{stages[0][1]}'"):
        config = read_json(stages[0][1] / "config.json")
        prompts = read_json(checkpoint.root / "config_sentence_transformers.json", {}).get("prompts") or {}
        if not config.get("include_prompt", True) and any(prompts.values()):
            raise UnsupportedError("pooling that leaves out the prompt (include_prompt) is not supported")
        flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        parts = [_pooled(mode, states, mask) for mode in ([modes] if isinstance(modes, str) else modes)]
    return _run_stages(stages[1:], ops.concat(parts, 1))


def cross_encoder_scores(checkpoint: Checkpoint, logits: Value) -> Value:
    config = checkpoint.config
    stated = (
        read_json(checkpoint.root / "config_sentence_transformers.json", {}).get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    usual = "Sigmoid" if config.num_labels == 1 else "Identity"
    return _activation(stated or usual)(_run_stages(checkpoint.stages, logits))


def _pooled(mode: str, states: Value, mask: Value) -> Value:
    """`mask` may pad either side."""
    is_token = ops.expand_dims(mask, 2) > 0
    if mode == "max":
        return ops.reduce_max(ops.where(is_token, states, -math.inf), 1, keepdims=False)
    ones = ops.cast(is_token, INT64)
    count, ordinal = ops.reduce_sum(ones, 1), ops.cumulative(ones, "add", 1) * ones
    choices = {
        "mean": ones,
        "mean_sqrt_len_tokens": ones,
        "weightedmean": ordinal,
        "cls": ops.equal(ordinal, 1),
        "lasttoken": ops.equal(ordinal, count) & is_token,
    }
    if mode not in choices:
        raise UnsupportedError(f"the pooling mode {mode!r} is not supported")
    weights = ops.cast(choices[mode], FLOAT32)
    total = ops.maximum(ops.reduce_sum(weights, 1, keepdims=False), 1e-9)
    weighted = ops.reduce_sum(ops.where(is_token, states * weights, 0), 1, keepdims=False)
    return weighted / (ops.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


def _run_stages(stages: list[tuple[str, Path]], x: Value) -> Value:
    for kind, folder in stages:
        with explaining(f"cannot read the module '{folder}'"):
            x = _run_stage(kind, folder, x)
    return x


def _run_stage(kind: str, folder: Path, x: Value) -> Value:
    if kind == "Dropout":
        return x
    if kind == "Normalize":
        return x / ops.maximum(ops.sqrt(ops.reduce_sum(x * x, 1)), 1e-12)
    if kind not in ("Dense", "LayerNorm"):
        raise UnsupportedError(f"sentence-transformers' module {kind} is not supported here")
    if not (folder / "model.safetensors").exists():
        raise UnsupportedError(f"'{folder}' has no model.safetensors. Pickled weights can run code, and are refused.")
    weights = {name: array_of(each.float()) for name, each in load_file(folder / "model.safetensors").items()}
    if kind == "LayerNorm":
        centred = x - ops.mean(x, 1)
        deviation = ops.sqrt(ops.mean(centred * centred, 1) + 1e-5)
        return centred / deviation * weights["norm.weight"] + weights["norm.bias"]
    return _dense(x, weights, read_json(folder / "config.json"))


def _dense(x: Value, weights: dict[str, Any], config: dict[str, Any]) -> Value:
    activation = _activation(config.get("activation_function", "Tanh"))
    result = activation(x @ weights["linear.weight"].T + weights.get("linear.bias", 0.0))
    if not config.get("use_residual"):
        return result
    return result + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)


def _activation(class_name: str) -> Callable[[Value], Value]:
    if (name := class_name.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {class_name} is not supported")
    return _ACTIVATIONS[name]
