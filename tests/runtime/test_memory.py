"""What a process holds, and what it depends on. Each script runs in a process of its own."""

import subprocess
import sys

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops

START = """
import gc, sys, numpy as np, netkiln as nk
from netkiln import ops
def status(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name)) / 1024
def megabytes(): return status("VmRSS")
def peak(): return status("VmHWM")
"""


def printed(script, *arguments):
    done = subprocess.run([sys.executable, "-c", START + script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout)


def scaling(factor):
    x = ops.placeholder("x", [1, 256])
    return nk.compile(nk.Graph([x], {"y": x @ (np.eye(256, dtype=np.float32) * factor)}))


@pytest.mark.parametrize("kept", [0, 5000, None])
def test_a_loaded_model_does_not_depend_on_its_file(tmp_path, kept):
    scaling(2).save(tmp_path / "old.kiln")
    scaling(3).save(tmp_path / "new.kiln")
    script = f"""
model = nk.load(sys.argv[1])
with open(sys.argv[1], "wb") as file:
    file.write(open(sys.argv[2], "rb").read()[:{kept}])
print(model.run({{"x": np.ones((1, 256), "f")}})["y"].sum())
"""
    assert printed(script, tmp_path / "old.kiln", tmp_path / "new.kiln") == 512


def test_models_load_on_either_side_of_a_wide_mapping(tmp_path):
    scaling(2).save(tmp_path / "model.kiln")
    script = """
import mmap
held, total = [], 0
for _ in range(30):
    held += [mmap.mmap(-1, 3 * 2**30, prot=0), nk.load(sys.argv[1])]
    total += held[-1].run({"x": np.ones((1, 256), "f")})["y"].sum()
print(total)
"""
    assert printed(script, tmp_path / "model.kiln") == 30 * 512


def test_compiling_and_loading_again_and_again_leaves_nothing():
    script = """
x, sizes = ops.placeholder("x", ["n"]), []
for _ in range(45):
    nk.compile(nk.Graph([x], {"y": -x})).run({"x": np.ones(3, "f")})
    gc.collect()
    sizes.append(megabytes())
print((sizes[-1] - sizes[14]) / 30)
"""
    assert printed(script) < 0.03


def test_only_the_packed_weights_outlive_a_compilation():
    script = """
def compiled(side):
    y = x = ops.placeholder("x", [1, side])
    for layer in range(12):
        y = y @ ops.transpose(ops.constant(np.full((side, side), layer, "f")), [1, 0])
    return nk.compile(nk.Graph([x], {"y": y}))
compiled(8)
gc.disable()
before, model = megabytes(), compiled(1024)
print(megabytes() - before)
"""
    assert printed(script) < 2.4 * 48  # the caller's own graph is the second copy
