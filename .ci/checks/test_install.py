"""A new user's installation. `make check-install` also installs and uses each extra."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("source", ["wheel", "git"], ids="from_{}".format)
def test_the_demo_runs_once_installed(source):
    command = [sys.executable, Path(__file__).parents[2] / "scripts/check_install.py", source]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and result.stdout.count(": passed") == 1, result.stdout + result.stderr
