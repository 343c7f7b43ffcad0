"""Opens a checkpoint without reading its weights: they stay mapped, in the type that they were saved in."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.pages import mark_mapped
from netkiln.frontends.aten.dtypes import from_torch


class Checkpoint:
    """`module` computes in float32, and its weights are memory that is never touched. `weights` has the real ones."""

    def __init__(self, folder: Path, kind: Any) -> None:
        self.folder, self.config = folder, AutoConfig.from_pretrained(folder, trust_remote_code=False)
        saved = kind.from_pretrained(folder, dtype="auto", use_safetensors=True, trust_remote_code=False)
        self.weights = {name: _array_of(tensor) for name, tensor in saved.state_dict().items()}
        with no_init_weights():
            self.module = kind.from_config(self.config, dtype=torch.float32, trust_remote_code=False).eval()


def _array_of(tensor: Tensor) -> Array:
    flat = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    array = flat.view(from_torch(tensor.dtype)).reshape(tensor.shape)
    return mark_mapped(array) if system.is_privately_mapped(tensor.data_ptr()) else array
