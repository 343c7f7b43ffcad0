"""Help, and the options that commands share."""

import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
import typer
from onnx import helper

from netkiln.cli.app import app
from tests.frontends.onnx_models import floats, make_model

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_an_example_that_parses(netkiln, name):
    assert f"Example: netkiln {name}" in netkiln(name, "--help").out
    COMMANDS[name].make_context(name, shlex.split(COMMANDS[name].epilog)[3:])


def test_the_overview_lists_every_command(netkiln):
    words = " ".join(netkiln("--help").out.split())
    assert all(f"{name} {command.help}" in words for name, command in COMMANDS.items())
    assert netkiln("bnech").status == 2


@pytest.mark.parametrize("command", [[], ["bench"]])
def test_help_imports_no_library_but_typer(command):
    def imported(*arguments):
        log = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True).stderr
        return {line.split()[-1].split(".")[0] for line in log.splitlines()[1:]}

    more = imported("-m", "netkiln", *command, "--help") - imported("-c", "import typer")
    assert more - sys.stdlib_module_names == {"netkiln"}


def test_precision_reaches_the_compiler(netkiln):
    x, w = floats(4, 256), floats(256, 256)
    onnx.save(make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w}), "m.onnx")
    np.save("x.npy", x)
    assert netkiln("compile", "m.onnx", "-o", "m.kiln", "--precision", "bfloat16").status == 0
    netkiln("run", "m.kiln", "-i", "x.npy", "-o", "y.npy")
    assert 1e-3 < np.abs(np.load("y.npy") - x @ w).max() < 0.5
    report = json.loads(netkiln("inspect", "m.onnx", "--precision", "bfloat16", "--json").out)
    assert report["memory"]["weight_bytes"] < 0.6 * w.nbytes
    (output,) = json.loads(netkiln("check", "m.onnx", "--precision", "bfloat16", "--json").out)["outputs"]
    assert 1e-4 < output["error"] < output["tolerance"]
    assert "compiled already" in netkiln("bench", "m.kiln", "--precision", "float32").status
    assert "'float32' and 'bfloat16'" in netkiln("inspect", "m.onnx", "--precision", "half").status
