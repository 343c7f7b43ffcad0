"""A new user's installation. `make check-install` also installs and uses each extra."""

import subprocess
import sys
from pathlib import Path


def test_the_demo_runs_from_a_wheel_and_from_git_and_missing_extras_name_their_commands():
    command = [sys.executable, Path(__file__).parents[2] / "scripts/check_install.py", "wheel", "git"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and result.stdout.count(": passed") == 2, result.stdout + result.stderr
