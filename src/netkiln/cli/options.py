"""The arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

_ON_THE_HUB = "here or at hf://owner/repo/file; or a checkpoint's folder, or hf://owner/repo"

GraphPath = Annotated[Path, typer.Argument(metavar="MODEL", help=f"An .onnx or a .pt2 file, {_ON_THE_HUB}.")]
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help=f"An .onnx, a .pt2 or a .kiln file, {_ON_THE_HUB}.")]
KilnOutput = Annotated[Path, typer.Option("--output", "-o", metavar="OUT.kiln", help="The file to write.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="An input's shape. A word in it leaves that size free."),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="float32|bfloat16", help="What products with weights round to.  [default: float32]"),
]
Operators = Annotated[
    list[Path] | None, typer.Option(metavar="FILE.py", help="First run this file, which defines operators of your own.")
]
Weights = Annotated[str | None, typer.Option(metavar="int4|int8", help="Quantize the weights, in blocks.")]
Threads = Annotated[int | None, typer.Option(help="The most threads to use.  [default: one for each core]")]
Target = Annotated[str, typer.Option(help="The CPU to compile for, such as x86-64-v3.")]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a page with the fused graph, its times and a roofline.")
]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


class Compiling(NamedTuple):
    shape: Shapes = None
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use int8, as `netkiln quantize` calibrated it.")
    ] = None
    precision: Precision = None
    operators: Operators = None
    weights: Weights = None
    state: Annotated[
        list[str] | None,
        typer.Option(metavar="auto | INPUT=OUTPUT", help="Keep this input as a session's state, fed by that output."),
    ] = None


class Pictures(NamedTuple):
    resize: Annotated[
        str | None,
        typer.Option(metavar="N | HxW", help="A picture's shorter side, or its size.  [default: 8/7 of --crop]"),
    ] = None
    crop: Annotated[
        str | None,
        typer.Option(metavar="N | HxW", help="What is kept of its centre.  [default: the model's size, or 224]"),
    ] = None
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="Subtracted from its values of 0 to 1.  [default: ImageNet's]")
    ] = None
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Then divides them.  [default: ImageNet's]")] = None
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes blue first; so do --mean and --std.")] = False
    range: Annotated[
        str | None,
        typer.Option(metavar="BLACK,WHITE", help="The picture's own values for those.  [default: by its type]"),
    ] = None


class Running(NamedTuple):
    more_inputs: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="INPUT")] = (
        None  # one --input takes several
    )
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", metavar="FILE.npz | NAME=FILE ...", help="The arrays or pictures to run on."),
    ] = None
    pictures: Pictures = Pictures()
    threads: Threads = None
    on: Annotated[
        str | None, typer.Option(metavar="URL", help="Run on a board: qemu://ARCH, ssh://user@host or tcp://host:port.")
    ] = None
    timeout: Annotated[
        float | None, typer.Option(help="The seconds that a call may take on a board.  [default: 300]")
    ] = None


_GROUPS = (Compiling, Pictures, Running)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of each group in its place, and the command gets the group."""

    @functools.wraps(command)
    def call(**given: Any) -> None:
        _call(command, given)

    parameters = list(_flattened(command))
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call


def _flattened(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for each in inspect.signature(function).parameters.values():
        yield from _flattened(each.annotation) if each.annotation in _GROUPS else [each.replace(kind=each.KEYWORD_ONLY)]


def _call(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    return function(*(_call(p.annotation, given) if p.annotation in _GROUPS else given[p.name] for p in parameters))
