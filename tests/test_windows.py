"""On Windows, every way in reaches the same clear refusal."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Python runs this as it starts. It takes away what Windows lacks.
WINDOWS = """
import mmap, os, signal, sys
del os.fork, os.register_at_fork, os.sysconf, os.killpg, os.geteuid, mmap.MAP_PRIVATE, signal.SIGKILL
sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None)
"""
REFUSAL = "netkiln cannot run models on Windows"


@pytest.fixture
def on_windows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WINDOWS)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    return lambda *words: subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "code",
    [
        "import netkiln",
        "import netkiln as nk; nk.compile('model.onnx')",
        "from netkiln import load; load('model.kiln')",
        "import netkiln.onnx_backend",
    ],
)
def test_a_program_gets_an_error_that_it_can_catch(on_windows, code):
    result = on_windows("-c", f"try: {code}\nexcept ImportError as error: print(error, type(error).__mro__)")
    assert REFUSAL in result.stdout and "netkiln.base.errors.Error" in result.stdout


@pytest.mark.parametrize("command", [["-m", "netkiln"], [Path(sys.executable).with_name("netkiln")]])
def test_the_command_gives_one_line(on_windows, command):
    result = on_windows(*command, "demo")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith(f"error: {REFUSAL}")
