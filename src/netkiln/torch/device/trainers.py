"""Has Hugging Face's accelerate, and so `Trainer`, choose the device. They know of an added one only by a variable."""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch

from netkiln.torch.tensors import own_device

_MODULE, _VARIABLE = "accelerate.state", "ACCELERATE_TORCH_DEVICE"


def offer_device() -> None:
    """Now if accelerate is loaded, or else when it is. A user's own choice stands."""
    if _VARIABLE in os.environ:
        return
    if hasattr(sys.modules.get(_MODULE), "PartialState"):
        _patch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Watcher())


def _patch(module: Any) -> None:
    start = module.PartialState.__init__

    @functools.wraps(start)
    def choosing(state: Any, cpu: bool = False, **options: Any) -> None:
        has_gpu = any(each.is_available() for each in (torch.cuda, torch.mps, torch.xpu))
        if os.environ.get(_VARIABLE) == str(own_device()):
            del os.environ[_VARIABLE]
        if not (cpu or has_gpu or _VARIABLE in os.environ):
            os.environ[_VARIABLE] = str(own_device())
            os.unsetenv(_VARIABLE)  # a child process does not have the device
        start(state, cpu, **options)

    module.PartialState.__init__ = choosing


class _Watcher(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                _patch(module)

            spec.loader.exec_module = load_and_patch
        return spec  # type: ignore[no-any-return]
