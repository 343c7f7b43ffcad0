"""A sample each of most entries of PyTorch's OpInfo database, on the device. `opinfo.py` alone runs all the samples."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PARTS = 2
LEAST_PASSING = 350
# Compiling is nearly all of this check's time, and these need many kernels or large ones.
COSTLY = [
    *("*3d*", "*_lowrank", "*linear_cross_entropy*", "*margin_loss", "*multi_head_attention*", "*quantile"),
    *("*upsample*", "combinations", "corrcoef", "cov", "gradient", "linalg.pinv*", "masked.*"),
    *("max_pool2d_with_indices_backward", "polygamma.*_n_[1-4]", "special.zeta"),
]


def verdicts(cache, *arguments):
    """In a process of its own, since a device stays registered, and so that a crash or a hang is a failure."""
    command = [sys.executable, Path(__file__).with_name("opinfo.py"), *arguments]
    environment = {**os.environ, "NETKILN_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    lines = run.stdout.splitlines()
    assert [line for line in lines if line.startswith("WRONG")] == []
    assert run.returncode == 0, f"after {lines[-1:]}: {run.stderr}"
    return [line.split()[0] for line in lines]


@pytest.mark.parametrize("part", range(1, PARTS + 1))
def test_entries_match_the_cpu_or_are_missing(part, tmp_path):
    found = verdicts(tmp_path, "--part", f"{part}/{PARTS}", "--samples", "1", "--skip", *COSTLY)
    assert found.count("equal") >= LEAST_PASSING / PARTS


def test_bad_inputs_raise_what_they_do_on_the_cpu(tmp_path):
    assert verdicts(tmp_path, "--errors").count("refused") >= 100
