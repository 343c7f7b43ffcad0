"""Models from `transformers`, as PyTorch runs them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch._inductor import config

from benchmarks.engines import Arrays, Run

_CHECKPOINTS = {
    "minilm": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": (transformers.AutoModelForImageClassification, "microsoft/resnet-50"),
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
}


def load(name: str) -> nn.Module:
    kind, checkpoint = _CHECKPOINTS[name]
    return kind.from_pretrained(checkpoint).eval()


def as_run(model: Callable[..., Any], **options: Any) -> Run:
    def run(inputs: Arrays) -> Arrays:
        with torch.no_grad():
            outputs = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}, **options)
        return {name: output.numpy() for name, output in outputs.items()}

    return run


def load_compiled(backend: str, settings: dict[str, Any], name: Path, threads: int) -> Run:
    torch.set_num_threads(threads)
    # PyTorch reads `freezing` while it traces, which is before `torch.compile`'s own options apply.
    for setting, value in settings.items():
        setattr(config, setting, value)
    return as_run(torch.compile(load(name.name), backend=backend, fullgraph=True))
