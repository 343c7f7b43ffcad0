"""The real models that benchmarks and checks use, each downloaded or exported once into the user's cache.

`python -m benchmarks.models [NAME ...]` makes them ahead of time.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks import inputs
from benchmarks.inputs import Inputs
from netkiln.base.files import writing

# Raise the number when a recipe changes, so that files made by the old one are not used.
CACHE = platformdirs.user_cache_path("netkiln-benchmarks") / "1"


@dataclass(frozen=True)
class Download:
    """An ONNX file as its publisher made it."""

    repository: str
    file: str

    def fetch(self) -> bytes:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository, self.file)).read_bytes()


@dataclass(frozen=True)
class Export:
    """A network of `benchmarks.networks`, through PyTorch's dynamo exporter or its TorchScript one."""

    network: str
    dynamo: bool = True
    symbolic: bool = True

    def fetch(self) -> bytes:
        from benchmarks import networks

        return getattr(networks, self.network)().to_onnx(dynamo=self.dynamo, symbolic=self.symbolic)


@dataclass(frozen=True)
class Model:
    source: Download | Export
    make_inputs: Callable[..., Inputs]
    example_sizes: list[tuple[int, ...]]


@dataclass(frozen=True)
class Workload:
    """A model at the one input size at which it is timed."""

    model: str
    inputs: Callable[[], Inputs]


_MINILM = "Xenova/all-MiniLM-L6-v2"
_LJSPEECH = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_MINILM_SIZES = [(1, 1), (1, 16), (3, 37), (8, 128)]
_GPT2_SIZES = [(1, 7, 0), (1, 1, 20), (2, 3, 5)]

MODELS = {
    "resnet18": Model(Export("resnet18", symbolic=False), inputs.pictures, [(1,)]),
    "resnet50": Model(Export("resnet50", symbolic=False), inputs.pictures, [(1,)]),
    "mobilenetv2": Model(Export("mobilenetv2", symbolic=False), inputs.pictures, [(1,)]),
    "vit": Model(Export("vit", symbolic=False), inputs.pictures, [(1,)]),
    "convnext": Model(Export("convnext", symbolic=False), inputs.pictures, [(1,)]),
    "efficientnet": Model(Export("efficientnet", dynamo=False, symbolic=False), inputs.pictures, [(1,)]),
    "regnet": Model(Export("regnet", dynamo=False, symbolic=False), inputs.pictures, [(1,)]),
    # From here on, sizes are symbolic.
    "resnet18-batched": Model(Export("resnet18", dynamo=False), inputs.pictures, [(8,)]),
    "resnet50-batched": Model(Export("resnet50", dynamo=False), inputs.pictures, [(8,)]),
    "mobilenetv2-batched": Model(Export("mobilenetv2", dynamo=False), inputs.pictures, [(8,)]),
    "unet": Model(Export("unet", dynamo=False), inputs.pictures, [(1, 192, 256), (2, 36, 20)]),
    "wav2vec2": Model(Export("wav2vec2", dynamo=False), inputs.sound, [(1, 32_000), (2, 3000)]),
    "distilbert": Model(Export("distilbert", dynamo=False), inputs.sentences, [(1, 128), (3, 37)]),
    "minilm": Model(Download(_MINILM, "onnx/model.onnx"), inputs.minilm, _MINILM_SIZES),
    "minilm-quantized": Model(Download(_MINILM, "onnx/model_quantized.onnx"), inputs.minilm, _MINILM_SIZES[1:]),
    "vit-dynamo": Model(Export("vit"), inputs.pictures, [(1,), (3,)]),
    "vit-torchscript": Model(Export("vit", dynamo=False), inputs.pictures, [(1,), (3,)]),
    "detr": Model(Export("detr", dynamo=False), inputs.pictures, [(1, 320, 416), (2, 197, 251)]),
    "distilgpt2-dynamo": Model(Export("distilgpt2"), inputs.gpt2, _GPT2_SIZES),
    "distilgpt2-torchscript": Model(Export("distilgpt2", dynamo=False), inputs.gpt2, _GPT2_SIZES),
    "t5-encoder": Model(Export("t5_encoder"), inputs.t5_encoder, [(1, 16), (3, 37), (1, 150)]),
    "t5-decoder": Model(Export("t5_decoder", dynamo=False), inputs.t5_decoder, [(1, 1, 16), (3, 9, 37)]),
    "whisper-encoder": Model(Export("whisper_encoder", dynamo=False), inputs.whisper_encoder, [(1,), (2,)]),
    "whisper-decoder": Model(Export("whisper_decoder"), inputs.whisper_decoder, [(1, 1, 1500), (2, 9, 300)]),
    "piper": Model(Download("rhasspy/piper-voices", _LJSPEECH), inputs.piper, [(each,) for each in inputs.SENTENCES]),
}

WORKLOADS = {
    "resnet18": Workload("resnet18", partial(inputs.pictures, 1)),
    "resnet50": Workload("resnet50", partial(inputs.pictures, 1)),
    "mobilenetv2": Workload("mobilenetv2", partial(inputs.pictures, 1)),
    "minilm-16": Workload("minilm", partial(inputs.minilm, 1, 16)),
    "minilm-128": Workload("minilm", partial(inputs.minilm, 1, 128)),
    "vit": Workload("vit", partial(inputs.pictures, 1)),
}
STANDARD_WORKLOADS = list(WORKLOADS)
WORKLOADS |= {
    "resnet18-x8": Workload("resnet18-batched", partial(inputs.pictures, 8)),
    "resnet50-x8": Workload("resnet50-batched", partial(inputs.pictures, 8)),
    "mobilenetv2-x8": Workload("mobilenetv2-batched", partial(inputs.pictures, 8)),
    "minilm-16-x8": Workload("minilm", partial(inputs.minilm, 8, 16)),
    "minilm-128-x8": Workload("minilm", partial(inputs.minilm, 8, 128)),
    "vit-x8": Workload("vit-dynamo", partial(inputs.pictures, 8)),
    "distilgpt2-decode": Workload("distilgpt2-dynamo", partial(inputs.gpt2, 1, 1, 128)),
}
# What `make bench` times, and on how many threads.
TABLE = [*((name, 2) for name in WORKLOADS), *((name, 1) for name in STANDARD_WORKLOADS)]
# Every other model can be timed by name, on its first example.
for _name, _model in MODELS.items():
    WORKLOADS.setdefault(_name, Workload(_name, partial(_model.make_inputs, *_model.example_sizes[0])))


def path(name: str) -> Path:
    """The ONNX file, weights included, of a model or a workload. The first call makes it."""
    model = WORKLOADS[name].model if name in WORKLOADS else name
    file = CACHE / f"{model}.onnx"
    if not file.exists():
        contents = MODELS[model].source.fetch()
        CACHE.mkdir(parents=True, exist_ok=True)
        with writing(file) as draft:
            draft.write(contents)
    return file


def examples(name: str) -> list[Inputs]:
    """Inputs for a model: of several sizes, if it takes them."""
    model = MODELS[name]
    return [model.make_inputs(*sizes) for sizes in model.example_sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description="Download or export the real models.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}; all by default")
    names = parser.parse_args().names or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"no model is named {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    for name in names:
        start = time.perf_counter()
        file = path(name)
        print(f"{name:24}{time.perf_counter() - start:6.1f} s{file.stat().st_size / 1e6:6.0f} MB  {file}", flush=True)


if __name__ == "__main__":
    main()
