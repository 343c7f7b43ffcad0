"""Runs the inputs that once failed, from the folder that NETKILN_REFERENCE names. A script exits 0 if all is well."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import netkiln as nk
from tests.frontends.onnx_models import assert_same

FAULTS = Path(os.environ["NETKILN_REFERENCE"], "faults").absolute()
SCRIPTS = sorted(FAULTS.glob("*.py"))
CASES = sorted(model.parent for model in FAULTS.glob("*/model.onnx"))


def test_there_are_scripts_and_cases():
    assert SCRIPTS and CASES


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_script_passes(script, tmp_path, tmp_path_factory):
    environment = {**os.environ, "NETKILN_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with Path(__file__).open() as lock:
        if "127.0.0.1" in script.read_text():  # its port is fixed, so it takes its turn among pytest's workers
            fcntl.flock(lock, fcntl.LOCK_EX)
        command = [sys.executable, script]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_the_case_gives_the_expected_outputs(folder):
    with np.load(folder / "inputs.npz") as inputs, np.load(folder / "expected.npz") as expected:
        outputs = nk.compile(folder / "model.onnx", cache=False).run(dict(inputs))
        assert outputs.keys() == set(expected)
        assert_same(list(outputs.values()), [expected[name] for name in outputs], rtol=1e-4, atol=1e-4)
