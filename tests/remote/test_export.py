"""Exports are built and run: here, and under qemu on a big-endian 32-bit CPU."""

import os
import re
import resource
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import netkiln as nk
from netkiln import demo, ops
from netkiln.cli.exporting import export_model
from netkiln.cli.options import Compiling
from netkiln.cli.sources import ModelFile
from netkiln.lang import targets
from netkiln.remote import toolchain
from netkiln.remote.export.bundle import default_name, export
from netkiln.remote.export.names import Scope

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ODD = '*/ "%s%n\\ ??/\n#error $name ../é'


class Export(NamedTuple):
    folder: Path
    launcher: list[str]

    def run(self, program, *arguments, **options):
        command = [*self.launcher, self.folder / program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    def build(self, name):
        """With the command that the example gives, and no warnings allowed."""
        example = f"{name}_example.c"
        command = re.search(r"python (-m ziglang .*)", (self.folder / example).read_text())[1]
        strict = [sys.executable, *shlex.split(command), "-Wall", "-Wextra", "-Werror"]
        subprocess.run(strict, cwd=self.folder, check=True)
        return self.run(f"{name}_example", cwd=self.folder)


def lookup_graph():
    x, ids = ops.placeholder("x", ["n", 3, 4]), ops.placeholder("ids", ["n"], "int64")
    gain = ops.placeholder("gain", [], "float32")
    outputs = {"y": x * gain, "rows": ops.take(ops.constant(TABLE), ids, 0), "total": ops.reduce_sum(x, None, False)}
    return nk.Graph([x, ids, gain], outputs, defaults={"gain": np.array(2, np.float32)})


@pytest.fixture(scope="module", params=["host", "powerpc"])
def exported(request, tmp_path_factory):
    """Two models in one folder."""
    folder = tmp_path_factory.mktemp("export") / "out"
    export_model(ModelFile(demo.MODEL_PATH, Compiling()), folder, request.param, None)
    export(nk.compile(lookup_graph(), target=request.param).artifact, folder, "lookup")
    return Export(folder, ["qemu-ppc"] if request.param == "powerpc" else [])


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("ids.npy", np.array([7, 0]))
    return "x=x.npy", "ids=ids.npy"


def test_the_program_classifies_digits(exported, tmp_path):
    images = np.load(demo.HELD_OUT_PATH)["images"][:16]
    np.save(tmp_path / "images.npy", images)
    result = exported.run("digits", tmp_path / "images.npy", "--threads=2", "--repeat", 2, "-o", tmp_path / "out")
    assert "2 runs: mean" in result.stdout, result.stderr
    expected = nk.compile(demo.MODEL_PATH).run({"images": images})["probabilities"]
    np.testing.assert_allclose(np.load(tmp_path / "out/probabilities.npy"), expected, atol=1e-5)


def test_the_example_builds_with_its_own_command(exported):
    expected = nk.compile(demo.MODEL_PATH).run({"images": np.zeros((1, 1, 8, 8), np.float32)})["probabilities"]
    label, *printed = exported.build("digits").stdout.split()
    assert label == "probabilities:"
    np.testing.assert_allclose(list(map(float, printed)), expected[0], atol=1e-5)


CALLER = r"""
#include <stdio.h>
#include "digits.h"
#include "lookup.h"

int main(void) {
    lookup_error error;
    if (!lookup_open("digits.weights", 1, &error)) puts(error.message);
    lookup_context *lookup = lookup_open("lookup.weights", 2, NULL);
    float x[12] = {1, 2}, image[64] = {0};
    int64_t id = 10;
    lookup_inputs inputs = {x, &id, NULL, 1};
    lookup_outputs outputs;
    if (!lookup_run(lookup, &inputs, &outputs, &error)) puts(error.message);
    id = 9;
    if (lookup_run(lookup, &inputs, &outputs, NULL))
        printf("%g %g %g %d\n", outputs.y.data[1], outputs.rows.data[3], *outputs.total.data, (int)outputs.y.shape[1]);
    inputs.x = NULL;
    if (!lookup_run(lookup, &inputs, &outputs, &error)) puts(error.message);
    lookup_close(lookup);

    static char weights[100000] __attribute__((aligned(64)));
    size_t bytes = fread(weights, 1, sizeof weights, fopen("digits.weights", "rb"));
    digits_context *digits = digits_open_memory(weights, bytes, 2, NULL);
    digits_inputs picture = {image, 1};
    digits_outputs classes;
    if (digits_run(digits, &picture, &classes, NULL)) printf("%d\n", (int)classes.probabilities.count);
    digits_close(digits);
    return 0;
}
"""


def test_two_libraries_share_a_program(exported):
    (exported.folder / "caller.c").write_text(CALLER)
    flags = toolchain.target_flags(targets.resolve("powerpc" if exported.launcher else "host"))
    files = ["caller.c", "libdigits.a", "liblookup.a", "-o", "caller"]
    command = [sys.executable, "-m", "ziglang", "cc", *flags, *toolchain.LINK_FLAGS, *files]
    subprocess.run(command, cwd=exported.folder, check=True)
    output = exported.run("caller", cwd=exported.folder).stdout
    wrong_weights, out_of_range, values, missing, classes = output.splitlines()
    assert "does not hold the weights" in wrong_weights
    assert "10" in out_of_range and "{" not in out_of_range
    assert (values, missing, classes) == ("4 39 3 3", "input 'x' is missing", "10")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("x", [X, X.astype(">f4"), np.asfortranarray(X)], ids=["plain", "big-endian", "fortran"])
def test_the_program_reads_every_form_of_npy(exported, inputs, x, version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    assert exported.run("lookup", *inputs).returncode == 0
    for name, expected in {"y": 2 * X, "rows": TABLE[[7, 0]], "total": X.sum()}.items():
        np.testing.assert_array_equal(np.load(f"{name}.npy"), expected, strict=True)


def test_an_optional_input_and_an_empty_batch(exported, inputs):
    np.save("gain.npy", np.float32(5))
    exported.run("lookup", *inputs, "gain=gain.npy")
    np.testing.assert_array_equal(np.load("y.npy"), 5 * X)
    np.save("x.npy", X[:0])
    np.save("ids.npy", np.zeros(0, np.int64))
    exported.run("lookup", *inputs)
    assert np.load("y.npy").shape == (0, 3, 4)


def refusal(result):
    assert result.returncode == 1 and result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert sorted(os.listdir()) == ["ids.npy", "x.npy"]
    return result.stderr


@pytest.mark.parametrize(
    ("file", "array", "message"),
    [
        ("x", X.astype(np.float64), "input 'x' has type float64, but the model takes float32"),
        ("x", X[0], "input 'x' has shape (3, 4), but the model takes (n, 3, 4)"),
        ("x", X[:1], "input 'ids' has size 2 on axis 0, not 1"),
        ("x", np.array(["text"]), "not plain numbers"),
        ("x", np.zeros(2, [("descr", "<f4")]), "not plain numbers"),
        ("ids", np.array([0, 2**40]), str(2**40)),
    ],
)
def test_a_wrong_array_is_refused(exported, inputs, file, array, message):
    np.save(file, array)
    assert message in refusal(exported.run("lookup", *inputs))


def test_a_damaged_file_is_refused(exported, inputs):
    whole = Path("x.npy").read_bytes()
    huge = whole.replace(b"(2, 3, 4), }" + b" " * 30, b"(" + b"9" * 33 + b", 3, 4)}")
    for data in [huge, whole.replace(b"shape", b"shade"), *(whole[:length] for length in (0, 7, 9, 50, 130))]:
        Path("x.npy").write_bytes(data)
        assert "cannot read 'x.npy'" in refusal(exported.run("lookup", *inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threads", "0"], "--threads takes a whole number"),
        (["--threads"], "needs a value"),
        (["--fast"], "no option '--fast'"),
        (["z=x.npy"], "no input named 'z'"),
        (["x=x.npy"], "given twice"),
        (["x.npy"], "say which input"),
        (["--weights", "x.npy"], "does not hold the weights"),
        (["--weights", "absent"], "cannot read the weights 'absent'"),
        (["-o", "x.npy"], "cannot write"),
    ],
)
def test_wrong_arguments_are_refused(exported, inputs, arguments, message):
    assert message in refusal(exported.run("lookup", *inputs, *arguments))


def test_usage_lists_the_inputs(exported):
    assert "  x: float32 (n, 3, 4)\n  ids: int64 (n)\n  gain: float32 (), optional" in exported.run("lookup").stderr


def test_a_full_disk_leaves_no_output(exported, inputs):
    result = exported.run("lookup", *inputs, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)))
    assert "cannot write './y.npy'" in refusal(result)


def test_odd_names_and_narrow_types(tmp_path):
    odd, keyword = ops.placeholder(ODD, ["int"], "bfloat16"), ops.placeholder("int", ["int"], "bool")
    outputs = {ODD: odd + odd, "../escape": ~keyword, "Escape": ops.cast(odd, "float16")}
    export(nk.compile(nk.Graph([odd, keyword], outputs)).artifact, tmp_path / "out", "odd")
    exported = Export(tmp_path / "out", [])
    assert exported.build("odd").returncode == 0
    np.save(tmp_path / "a.npy", np.array([1.5, -3], ml_dtypes.bfloat16))
    np.save(tmp_path / "b.npy", np.array([2, 0], np.uint8).view(bool))
    result = exported.run("odd", "s_n_error_name_e=a.npy", "int=b.npy", "-o", "results", cwd=tmp_path)
    assert ODD.replace("\n", "\\n") in result.stdout
    results = {path.stem: np.load(path) for path in (tmp_path / "results").iterdir()}
    assert results.pop("s_n_error_name_e").view(ml_dtypes.bfloat16).tolist() == [3, -6]
    assert {name: each.tolist() for name, each in results.items()} == {"escape": [False, True], "escape_2": [1.5, -3]}


def test_names_become_distinct_identifiers():
    scope = Scope()
    names = [scope.identifier(each, "input") for each in ("x", "X", "x.2", "0", "", "class", "size_t", "onnx::Add_3")]
    assert names == ["x", "x_2", "x_2_2", "input_0", "input", "class_", "size_t_", "onnx_add_3"]
    assert default_name(Path("3d-net.v2.onnx")) == "model_3d_net_v2"


def test_other_files_are_kept(tmp_path):
    artifact = nk.compile(lookup_graph()).artifact
    (tmp_path / "mine.h").write_text("mine")
    with pytest.raises(nk.Error, match=r"mine\.h' is in the way"):
        export(artifact, tmp_path, "mine")
    assert export(artifact, tmp_path, "lookup") == export(artifact, tmp_path, "lookup")
    assert (tmp_path / "mine.h").read_text() == "mine" and len(os.listdir(tmp_path)) == 6


def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    artifact = nk.compile(lookup_graph()).artifact
    monkeypatch.setattr(os, "fsync", full)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(nk.Error, match="No space left"):
            export(artifact, folder, "lookup")
    with pytest.raises(nk.Error, match="must be a C identifier"):
        export(artifact, tmp_path, "../lookup")
    assert os.listdir(tmp_path) == []


def test_a_kiln_file_keeps_its_target(tmp_path):
    nk.compile(lookup_graph(), target="powerpc").save(path := tmp_path / "lookup.kiln")
    with pytest.raises(nk.Error, match="compiled for powerpc, not aarch64"):
        export_model(ModelFile(path, Compiling()), tmp_path / "out", "aarch64", None)
    with pytest.raises(nk.Error, match="--shape cannot change it"):
        export_model(ModelFile(path, Compiling(["x=1x3x4"])), tmp_path / "out", None, None)
    subprocess.run([sys.executable, "-m", "netkiln", "export", path, "-o", tmp_path / "out"], check=True)
    assert Export(tmp_path / "out", ["qemu-ppc"]).run("lookup", "--help").returncode == 0


@pytest.mark.parametrize("source", [toolchain.RUNTIME, *sorted(toolchain.C_FOLDER.parent.glob("export/c/*.c"))])
def test_the_c_code_has_no_warnings(source, tmp_path):
    flags = [*toolchain.target_flags(targets.NAMED["powerpc"]), "-std=c11", "-Wall", "-Wextra", "-Werror", "-DMODEL=m"]
    command = [sys.executable, "-m", "ziglang", "cc", *flags, "-I", toolchain.C_FOLDER, "-c", source]
    subprocess.run([*command, "-o", tmp_path / "out.o"], check=True)
