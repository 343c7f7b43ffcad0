"""What `netkiln.text` needs of a checkpoint beside its graph, as `formats.texts` lists it."""

import json
from typing import Any

from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, GenerationConfig

from netkiln.formats import texts
from netkiln.frontends.checkpoint.loading import Checkpoint, explaining, first_line, read_json

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_SPLITTING = ("normalizer", "pre_tokenizer", "model", "decoder")
_LONGEST_TEXT = 2**20  # a tokenizer with no limit states a huge one
_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty")


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Or the reason that there is none. The graph is of use without it."""
    if not any(path for pattern in _TOKENIZER_FILES for path in checkpoint.folder.glob(pattern)):
        return "its checkpoint has no tokenizer.json"
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:
        return f"transformers cannot open its checkpoint's tokenizer: {first_line(error)}"
    return tokenizer if hasattr(tokenizer, "backend_tokenizer") else "the tokenizers library cannot run its tokenizer"


def attachments_of(checkpoint: Checkpoint, tokenizer: Any) -> dict[str, str]:
    is_decoder = checkpoint.task == "generate"
    with explaining(f"cannot read the settings in '{checkpoint.root}'"):
        settings = {"task": checkpoint.task, **(_generating if is_decoder else _encoding)(checkpoint)}
        if isinstance(tokenizer, str):
            return {texts.SETTINGS: json.dumps({**settings, "no_tokenizer": tokenizer})}
        backend = (_as_saved if is_decoder else _truncating)(checkpoint, tokenizer)
        backend.no_padding()
        template = tokenizer.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        settings["special_tokens"] = tokenizer.special_tokens_map
        if is_decoder and not settings["end_tokens"] and tokenizer.eos_token_id is not None:
            settings["end_tokens"] = [tokenizer.eos_token_id]
        found = {texts.SETTINGS: json.dumps(settings), texts.TOKENIZER: backend.to_str(), texts.CHAT_TEMPLATE: template}
    return {name: text for name, text in found.items() if text}


def _as_saved(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    """transformers rebuilds some tokenizers from their class, and they then split text unlike the training's."""
    parts, saved = json.loads(tokenizer.backend_tokenizer.to_str()), read_json(checkpoint.folder / "tokenizer.json", {})
    parts |= {name: saved[name] for name in _SPLITTING if name in saved}
    return Tokenizer.from_str(json.dumps({**parts, "truncation": None}))


def _truncating(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    backend, own = tokenizer.backend_tokenizer, read_json(checkpoint.folder / "sentence_bert_config.json", {})
    if own.get("do_lower_case"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    limits = own.get("max_seq_length") or tokenizer.model_max_length, positions_of(checkpoint), _LONGEST_TEXT
    backend.enable_truncation(int(min(each for each in limits if each > 0)), direction=tokenizer.truncation_side)
    return backend


def positions_of(checkpoint: Checkpoint) -> int:
    """The most that it takes, or 0."""
    return max(getattr(checkpoint.config.get_text_config(), "max_position_embeddings", 0) or 0, 0)


def _generating(checkpoint: Checkpoint) -> dict[str, Any]:
    config = read_json(checkpoint.folder / "generation_config.json", {})
    ends = config.get("eos_token_id", GenerationConfig.from_model_config(checkpoint.config).eos_token_id)
    sampling = {name: config.get(name) for name in _SAMPLING}
    sampling["max_tokens"], sampling["stop"] = config.get("max_new_tokens"), config.get("stop_strings")
    sampling["temperature"] = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
    return {
        "end_tokens": [ends] if isinstance(ends, int) else ends or [],
        "sampling": {name: value for name, value in sampling.items() if value is not None},
    }


def _encoding(checkpoint: Checkpoint) -> dict[str, Any]:
    config, own = checkpoint.config, read_json(checkpoint.root / "config_sentence_transformers.json", {})
    if checkpoint.task == "classify":
        labels = [str(config.id2label[number]) for number in range(config.num_labels)]
        return {"labels": labels, "is_multilabel": config.problem_type == "multi_label_classification"}
    return {"prompts": own.get("prompts") or {}, "default_prompt": own.get("default_prompt_name")}
