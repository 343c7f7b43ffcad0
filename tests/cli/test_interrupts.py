"""Ctrl-C, sent to a process that is where Python cannot hear it."""

import os
import signal
import subprocess
import sys

import onnx
import pytest

from tests.frontends.onnx_models import parse

COMMAND = "bench", "endless.onnx", "--operators", "script.py"
ENDLESS = """g (float[1] x) => (float[1] y) {
    go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) { w = Neg(v) d = Equal(w, w) }>
}"""

# Says when a call is about to enter compiled code.
ANNOUNCE = """
from netkiln.runtime.executable import Executable

def announcing(self, *arguments, start=Executable.__init__):
    start(self, *arguments)
    entry = self._code.entry
    self._code.entry = lambda words: (print("ready", flush=True), entry(words))[1]

Executable.__init__ = announcing
"""

# A second lock of one mutex never returns, whatever signal comes.
STUCK = """
import ctypes
def stick():
    lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(256)
    lock(mutex)
    print("ready", flush=True)
    lock(mutex)
"""


def interrupt(folder, script, *arguments):
    """Gives the status and the rest of the output."""
    (folder / "script.py").write_text(script)
    with subprocess.Popen(
        [sys.executable, "-m", "netkiln", *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
            process.send_signal(signal.SIGINT)
            return process.wait(60), process.stdout.read()
        finally:
            process.kill()


def test_an_endless_loop_is_stopped(tmp_path):
    onnx.save(parse(ENDLESS), tmp_path / "endless.onnx")
    assert interrupt(tmp_path, ANNOUNCE, *COMMAND) == (130, "")


def test_a_write_that_is_stuck_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "out").write_text("old")
    script = f"{STUCK}from netkiln.base.files import writing\n"
    script += "with writing('out') as file:\n    file.write(b'new')\n    stick()"
    assert interrupt(tmp_path, script, *COMMAND) == (130, "")
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "out").read_text()) == (["out", "script.py"], "old")


def test_an_interrupt_that_a_finalizer_swallows_still_counts(tmp_path):
    script = (
        "import time\nclass Slow:\n    def __del__(self):\n        print('ready', flush=True)\n        time.sleep(99)\n"
    )
    assert interrupt(tmp_path, f"{script}Slow()\ntime.sleep(99)", *COMMAND) == (130, "")


def test_a_scripts_child_does_not_speak_for_it(tmp_path):
    script = "import os, signal, time\nif not os.fork():\n    try:\n        signal.raise_signal(signal.SIGINT)\n"
    (tmp_path / "script.py").write_text(f"{script}    finally:\n        os._exit(0)\nos.wait()\ntime.sleep(1)")
    assert subprocess.run([sys.executable, "-m", "netkiln", "compat", tmp_path / "script.py"]).returncode == 0


def test_a_script_under_compat_may_catch_it_unless_it_is_stuck(tmp_path):
    script = "import time\ntry:\n    print('ready', flush=True)\n    time.sleep(99)\nexcept KeyboardInterrupt:\n"
    script += "    time.sleep(1)\n    print('saved')"
    assert interrupt(tmp_path, script, "compat", "script.py") == (0, "saved\n")
    assert interrupt(tmp_path, f"{STUCK}stick()", "compat", "script.py") == (130, "")
