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


def test_winograds_method_holds_one_band_of_a_large_picture():
    script = """
x, filters = ops.placeholder("x", [1, "h", "w", 64]), np.random.default_rng(0).standard_normal((64, 64, 3, 3), "f")
model = nk.compile(nk.Graph([x], {"y": ops.move_axis(ops.conv(ops.move_axis(x, 3, 1), ops.constant(filters)), 1, 3)}))
assert "WinogradProduct" in [kernel.kind for kernel in model.artifact.manifest.kernels]
picture = np.ones((1, 512, 512, 64), "f")
before, result = megabytes(), model.run({"x": picture})
print(peak() - before)
"""
    assert printed(script) < 64 + 20


def test_finding_a_few_elements_takes_memory_for_a_few():
    script = """
x = ops.placeholder("x", ["n", "m"], "uint8")
model = nk.compile(nk.Graph([x], {"y": ops.flat_nonzero(x > 1)}))
data = np.ones((2**13, 2**13), np.uint8)
data[5, 7] = 2
before = megabytes()
assert model.run({"x": data})["y"].tolist() == [5 * 2**13 + 7]
print(peak() - before)
"""
    assert printed(script) < 64 + 20  # the mask itself
