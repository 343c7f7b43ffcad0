"""Decides whether a model is served as text, and gives it its inputs, outputs and instance."""

import asyncio
import json
from typing import Any, NamedTuple

from netkiln.api.model import ArtifactModel, Model
from netkiln.formats import texts
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.completion import ConfigError, data_type_for
from netkiln.serve.messages import dtype_of
from netkiln.serve.options import Options


class _Tensor(NamedTuple):
    datatype: str
    dims: tuple[int, ...] = (1,)
    optional: bool = False


_OPTIONAL_TEXT, _TEXTS = _Tensor("BYTES", optional=True), _Tensor("BYTES", (-1,))
# A language model's are named as in Triton's vLLM back end.
_INPUTS = {
    "generate": {
        "text_input": _OPTIONAL_TEXT,
        "messages": _OPTIONAL_TEXT,
        "token_ids": _Tensor("INT64", (-1,), optional=True),
        "sampling_parameters": _OPTIONAL_TEXT,
        "stream": _Tensor("BOOL", optional=True),
        "exclude_input_in_output": _Tensor("BOOL", optional=True),
    },
    "embed": {"text_input": _TEXTS},
    "classify": {"text_input": _TEXTS, "query": _OPTIONAL_TEXT},
}


def task_of(model: Model, config: Any) -> str:
    """Empty if it has no tokenizer, or if its configuration asks for the graph's own inputs."""
    if not isinstance(model, ArtifactModel) or {each.name for each in config.input} & {x.name for x in model.inputs}:
        return ""
    attached = model.artifact.attachments()
    task: str = json.loads(attached[texts.SETTINGS])["task"] if texts.TOKENIZER in attached else ""
    return task if task in _INPUTS else ""


async def load(setup: Setup, model: Model, options: Options) -> list[Instance]:
    _configure(setup, model)
    return [await asyncio.to_thread(_start, setup, model, options, asyncio.get_running_loop())]


def _start(setup: Setup, model: Model, options: Options, loop: asyncio.AbstractEventLoop) -> Instance:
    import netkiln.text

    text_model = netkiln.text.load(model)  # it names the extra that the next imports need
    if setup.task == "generate":
        from netkiln.serve.text.generator import Generator

        return Generator(text_model, setup, options, loop)
    from netkiln.serve.text.encoder import Encoder

    return Encoder(text_model, setup, loop)


def _configure(setup: Setup, model: Model) -> None:
    config = setup.config
    if config.HasField("sequence_batching"):
        raise ConfigError("a text model takes no sequences: send the whole conversation", "sequence_batching")
    for name in ("instance_group", "dynamic_batching", "batch_input", "batch_output"):  # it does its own batching
        config.ClearField(name)
    config.backend, config.platform = "netkiln", ""
    _describe("input", config.input, _INPUTS[setup.task])
    _describe("output", config.output, _outputs(setup.task, model))
    if setup.task != "generate" and all(each.name != "text_input" for each in config.input):
        raise ConfigError("the model's input 'text_input' is not in its configuration", "input")
    setup.complete()


def _outputs(task: str, model: Model) -> dict[str, _Tensor]:
    if task == "generate":
        return {"text_output": _Tensor("BYTES")}
    name, source = ("embedding", "sentence_embedding") if task == "embed" else ("scores", "scores")
    return {name: _Tensor("FP32", (-1, next(int(each.shape[1]) for each in model.outputs if each.name == source)))}


def _describe(role: str, entries: Any, tensors: dict[str, _Tensor]) -> None:
    """Those that are written may be fewer, and may have other shapes."""
    for name, tensor in () if entries else tensors.items():
        entries.add(name=name, **({"optional": True} if tensor.optional else {}))
    for entry in entries:
        if entry.name not in tensors:
            raise ConfigError(f"the model has no {role} '{entry.name}'; it has {', '.join(tensors)}", f'"{entry.name}"')
        tensor = tensors[entry.name]
        data_type = data_type_for(dtype_of(tensor.datatype))
        if entry.data_type not in (0, data_type):
            raise ConfigError(f"{role} '{entry.name}' is {tensor.datatype} in the model", f'"{entry.name}"')
        entry.data_type = data_type
        entry.dims[:] = entry.dims[:] or tensor.dims
