"""Runs torch_npu's own tests, from the folder that NETKILN_REFERENCE names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["ifmr", "deep_norm", "conv_empty_channel"])
def test_passes_with_no_skip_and_no_fallback(name, tmp_path):
    script = Path(os.environ["NETKILN_REFERENCE"], "acceptance", f"{name}.py")
    environment = {**os.environ, "NETKILN_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-m", "netkiln", "compat", script], env=environment, capture_output=True)
    report = result.stderr.decode()
    assert result.returncode == 0 and "Ran 1 test" in report and report.endswith("\nOK\n"), report
    assert "falls back" not in report


def test_transformers_generates_and_trains(tmp_path):
    command = [sys.executable, "-m", "netkiln", "compat", Path(__file__).with_name("npu_transformers.py"), tmp_path]
    result = subprocess.run(
        command, env={**os.environ, "NETKILN_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0 and result.stdout.count("the loss fell") == 2, result.stderr[-3000:]
