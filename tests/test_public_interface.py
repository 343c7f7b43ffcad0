"""What a release has offered stays. `python -m tests.test_public_interface` prints today's list."""

import importlib
import inspect
import re
from pathlib import Path

import typer

import netkiln as nk
from netkiln import lang
from netkiln.cli.app import app
from netkiln.lang import functions
from netkiln.remote.board import Board
from netkiln.runtime.session import Session
from netkiln.text import TextModel

PINNED = Path(__file__).with_name("public_interface.txt")
MODULES = ["", ".ops", ".params", ".onnx_backend", ".extend", ".torch", ".torch.fused", ".serve.cluster", ".text"]
MODULES += [".onnxruntime"]
CLASSES = [nk.Model, Board, Session, TextModel]
FOR_KERNELS = [
    *(lang.Kernel.constant, lang.Kernel.lane_numbers, lang.Kernel.loop, lang.Kernel.variable, lang.Kernel.when),
    *(lang.Pointer.load, lang.Pointer.store, lang.Target.lanes, lang.Expr.to, lang.Expr.fold_lanes),
    *(lang.greater_of, lang.lesser_of, lang.multiply_add, lang.select),
    *(functions.cos, functions.erf, functions.exp, functions.log, functions.sin, functions.tanh),
]


def described(name, thing):
    """Without annotations, which a program does not depend on."""
    if inspect.isclass(thing) or not callable(thing):
        return name
    if overload := getattr(thing, "default", None):  # an operator of PyTorch's
        return f"{name}: {overload._schema}"
    parameters = inspect.signature(thing).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return name + re.sub(r"<function .*? at \w+>", "...", str(signature))


def interface():
    for module in (importlib.import_module(f"netkiln{name}") for name in MODULES):
        yield from (described(f"{module.__name__}.{name}", getattr(module, name)) for name in sorted(module.__all__))
    for cls in CLASSES:
        members = [(name, member) for name, member in inspect.getmembers(cls) if not name.startswith("_")]
        yield from (described(f"{cls.__name__}.{name}", member) for name, member in members)
    yield from (described(f"lang: {each.__qualname__}", each) for each in FOR_KERNELS)
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        yield " ".join(["netkiln", name, *sorted(flags)])


def entries(lines):
    """Flags and keywords count one by one, so that a new one is a new line and no old line changes."""
    for line in lines:
        if line.startswith("netkiln "):
            _, command, *flags = line.split()
            yield from (f"netkiln {command} {flag}" for flag in ["", *flags])
        elif keywords := re.fullmatch(r"([\w.]+\(.*\*), (.*)\)", line):
            yield from (f"{keywords[1]}, {each})" for each in re.split(r", (?=\w+=|\*\*)", keywords[2]))
        else:
            yield line


def test_the_public_names_and_signatures_are_those_pinned():
    assert set(entries(interface())) == set(entries(PINNED.read_text().splitlines()))


if __name__ == "__main__":
    print(*interface(), sep="\n")
