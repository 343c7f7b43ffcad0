"""Opens a checkpoint without reading its weights: they stay mapped, in the type that they were saved in."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto
from transformers.utils import logging

from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.errors import Error, FileError, UnsupportedError
from netkiln.base.files import reading
from netkiln.base.pages import mark_mapped
from netkiln.frontends.aten.dtypes import from_torch

# By the end of an architecture's name: the class that opens it, and its task in `formats.texts`.
_HEADS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "classify"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "other"),
    "ForQuestionAnswering": ("AutoModelForQuestionAnswering", "other"),
    "ForImageClassification": ("AutoModelForImageClassification", "other"),
}
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NO_SAFETENSORS = (
    "'{}' has no weights in .safetensors files. Pickled ones, such as pytorch_model.bin, can run code and are refused. "
    "If you trust them, open them with transformers and call save_pretrained."
)


class Checkpoint:
    """`module` computes in float32, and its weights are memory that is never touched. `weights` has the real ones."""

    def __init__(self, root: Path) -> None:
        self.root, self.folder, self.stages = root, *_sentence_stages(root)
        _check_config(self.folder)
        with explaining(f"cannot open the checkpoint '{self.folder}'"):
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            kind, self.task = _kind_of(self.config, is_pooled=any(name == "Pooling" for name, _ in self.stages))
            self.weights, self.missing = _read_weights(self.folder, kind)
            with no_init_weights():
                self.module = kind.from_config(self.config, dtype=torch.float32, trust_remote_code=False).eval()


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries' progress bars and advice are about uses that netkiln does not make of them."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # the libraries' errors share no base class
        raise FileError(f"{problem}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def read_json(path: Path, missing: Any = None) -> Any:
    if missing is not None and not path.exists():
        return missing
    with reading(path) as file, explaining(f"'{path}' is not JSON"):
        return json.load(file)


def array_of(tensor: Tensor) -> Array:
    flat = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    array = flat.view(from_torch(tensor.dtype)).reshape(tensor.shape)
    return mark_mapped(array) if system.is_privately_mapped(tensor.data_ptr()) else array


def _sentence_stages(root: Path) -> tuple[Path, list[tuple[str, Path]]]:
    """The transformer's folder, and the kind and the folder of each module that sentence-transformers runs after it."""
    stages = []
    with explaining(f"'{root / 'modules.json'}' is not as sentence-transformers writes it"):
        for module in read_json(root / "modules.json", []):
            if not module["type"].startswith("sentence_transformers."):
                raise UnsupportedError(f"the module '{module['type']}' is the checkpoint's own code, which is not run")
            if Path(module["path"]).is_absolute() or ".." in Path(module["path"]).parts:
                raise FileError(f"the module '{module['path']}' lies outside the checkpoint's folder")
            stages.append((module["type"].rpartition(".")[2], root / module["path"]))
    if stages and stages[0][0] != "Transformer":
        raise UnsupportedError(f"sentence-transformers' module {stages[0][0]} is not supported")
    return stages[0][1] if stages else root, stages[1:]


def _check_config(folder: Path) -> None:
    config = read_json(folder / "config.json")
    if not isinstance(config, dict):
        raise FileError(f"'{folder / 'config.json'}' is not a transformers configuration")
    if str(config.get("model_type")) not in transformers.CONFIG_MAPPING:
        if config.get("auto_map"):
            raise UnsupportedError(f"'{folder}' needs remote code (trust_remote_code), which netkiln does not run")
        problem = f"transformers {transformers.__version__} has no model_type {config.get('model_type')!r}"
        raise UnsupportedError(f"{problem}, which '{folder / 'config.json'}' asks for")
    if code := _remote_models(config):
        raise UnsupportedError(f"'{folder}' needs remote code ({code[0]}), which netkiln does not run")
    if config.get("quantization_config"):
        raise UnsupportedError(f"'{folder}' is quantized already. Give the original checkpoint, with weights='int4'.")


def _remote_models(config: dict[str, Any]) -> list[str]:
    """Classes that stand in for transformers' own. One that has since joined the library keeps its name there."""
    mapped = config.get("auto_map") if isinstance(config.get("auto_map"), dict) else {}
    classes = [str(code) for name, code in dict(mapped or {}).items() if name.startswith("AutoModel")]
    return [] if any(hasattr(transformers, code.rpartition(".")[2]) for code in classes) else classes


def _kind_of(config: Any, *, is_pooled: bool) -> tuple[Any, str]:
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    architecture = next(iter(config.architectures or []), causal or "")
    head = next((each for end, each in _HEADS.items() if architecture.endswith(end)), None)
    if config.is_encoder_decoder and not head:
        raise UnsupportedError(
            f"{architecture or config.model_type} has an encoder and a decoder, which a checkpoint may not. "
            "Export the two to ONNX, and compile the decoder with state='auto'."
        )
    is_causal = architecture == causal or architecture.endswith(("ForCausalLM", "ForConditionalGeneration"))
    if not is_pooled and not head and causal and is_causal:
        return transformers.AutoModelForCausalLM, "generate"
    return (getattr(transformers, head[0]), head[1]) if head and not is_pooled else (transformers.AutoModel, "embed")


def _read_weights(folder: Path, kind: Any) -> tuple[dict[str, Array], set[str]]:
    """By the module's names, and the names that the files lack. The configuration may misstate their type."""
    files: list[Any] = [safe_open(path, "pt") for path in sorted(folder.glob("model*.safetensors"))]
    if not files:
        raise UnsupportedError(_NO_SAFETENSORS.format(folder))
    stored = {name: (file, file.get_slice(name)) for file in files for name in file.keys()}  # noqa: SIM118
    sizes: Counter[str] = Counter()
    for _, tensor in stored.values():
        sizes[tensor.get_dtype()] += torch.Size(tensor.get_shape()).numel()
    usual = max(_FLOATS, key=sizes.__getitem__)
    options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    saved, report = kind.from_pretrained(folder, dtype=_FLOATS[usual], ignore_mismatched_sizes=True, **options)
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise FileError(f"'{name}' has the shape {tuple(found)}, but config.json in '{folder}' implies {tuple(wanted)}")
    tensors = saved.state_dict()
    for name, (file, tensor) in stored.items():
        if name in tensors and tensor.get_dtype() != usual and list(tensors[name].shape) == tensor.get_shape():
            tensors[name] = file.get_tensor(name)
    return {name: array_of(tensor) for name, tensor in tensors.items()}, set(report["missing_keys"])
