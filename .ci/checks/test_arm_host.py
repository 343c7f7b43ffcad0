"""netkiln itself on ARM: an aarch64 Python, under qemu, compiles and runs the demo in float32 and in int8."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import netkiln as nk
from netkiln.demo import HELD_OUT_PATH, MODEL_PATH
from tests.remote.boards import require

ROOT = Path(__file__).parents[2]
PYTHON_VERSION = "3.12"

QUANTIZE = """
import numpy as np, netkiln as nk
from netkiln.compiler import Build
from netkiln.demo import HELD_OUT_PATH, MODEL_PATH
from netkiln.lang.targets import host

images = np.load(HELD_OUT_PATH)["images"]
graph = nk.quantize(MODEL_PATH, [{"images": images[:100]}], method="minmax")
np.save("int8.npy", nk.compile(graph).run({"images": images})["probabilities"])
print(Build(graph, host()).emitted)
"""
RUN_AS_A_BOARD = """
import numpy as np, netkiln as nk
from netkiln.remote.local import LocalTransport

x = nk.ops.placeholder("x", [2])
target = LocalTransport([]).processor().target
print(target, nk.compile(nk.Graph([x], {"y": x + 1}), target=target).run({"x": np.float32([1, 2])})["y"])
"""


@pytest.fixture(scope="module")
def arm_folder(tmp_path_factory):
    """Has conda-forge's Python and C library in `env`, and netkiln's dependencies in `site`."""
    folder = tmp_path_factory.mktemp("aarch64")
    create = ["micromamba", "create", "-q", "-y", "-p", folder / "env", "-c", "conda-forge", "--no-pyc"]
    packages = [f"python={PYTHON_VERSION}", "sysroot_linux-aarch64", "libstdcxx"]
    subprocess.run([*create, "--platform", "linux-aarch64", *packages], check=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", folder / "site"]
    wheels = ["--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    subprocess.run([*install, *wheels, f"--python-version={PYTHON_VERSION}", *dependencies], check=True)
    return folder


@pytest.fixture
def arm_python(arm_folder, tmp_path):
    def run(cpu, *arguments, flags=None, status=0):
        """qemu shows a file of the sysroot in place of the machine's, so `flags` can be those of /proc/cpuinfo."""
        sysroot = arm_folder / "env/aarch64-conda-linux-gnu/sysroot"
        (sysroot / "proc").mkdir(exist_ok=True)
        (sysroot / "proc/cpuinfo").write_text(f"Features\t: {flags}\n" if flags else "")
        command = [require("qemu-aarch64"), "-cpu", cpu, "-L", sysroot, arm_folder / "env/bin/python"]
        command[1:1] = ["-E", f"LD_LIBRARY_PATH={arm_folder}/env/lib"]
        environment = {
            **os.environ,
            "PYTHONPATH": f"{ROOT}/src:{arm_folder}/site",
            "PYTHONPYCACHEPREFIX": str(arm_folder / "bytecode"),
            "NETKILN_CACHE_DIR": str(tmp_path / "cache"),
        }
        result = subprocess.run([*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


def test_the_demo_runs(arm_python):
    assert json.loads(arm_python("cortex-a76", "-m", "netkiln", "demo", "--json"))["accuracy"] > 0.95


def test_the_demo_is_quantized_and_runs_with_sdot(arm_python, tmp_path):
    assert "\tsdot\t" in arm_python("cortex-a76", "-c", QUANTIZE)
    expected = nk.compile(MODEL_PATH).run({"images": np.load(HELD_OUT_PATH)["images"]})["probabilities"]
    assert np.mean(np.load(tmp_path / "int8.npy").argmax(1) == expected.argmax(1)) > 0.99


def test_it_runs_a_model_for_its_own_board_target(arm_python):
    said = arm_python("cortex-a76", "-c", RUN_AS_A_BOARD, flags="fp asimd atomics fphp asimdhp asimddp")
    assert said == "aarch64 -mattr=+dotprod,+fullfp16 [2. 3.]\n"


def test_an_older_cpu_refuses_by_name(arm_python, tmp_path):
    nk.compile(MODEL_PATH, target="aarch64 -mcpu=cortex-a76").save(tmp_path / "newer.kiln")
    said = arm_python("cortex-a53", "-c", "import netkiln; netkiln.load('newer.kiln')", status=1)
    assert "this CPU lacks dotprod, fullfp16" in said
