"""Whatever goes wrong on a board is an nk.Error, in time, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import netkiln as nk
from netkiln.remote.protocol import Frame, Kind, pack
from tests.remote.boards import (
    X,
    assert_nothing_left,
    assert_runs,
    dense,
    faulty,
    programs_in,
    put_first_on_path,
    require,
    write_script,
)


@pytest.mark.parametrize(("fault", "message"), [("crash", "crashed on a bad memory"), ("hang", "not finish in 0.5 s")])
def test_a_faulty_model_is_reported_and_the_board_goes_on(place, fault, message):
    with nk.connect(place.url) as board:
        healthy = board.load(dense(board.target))
        if fault == "hang":
            board._timeout = 0.5  # for it alone: on a busy machine, the others may need longer
        remote = board.load(faulty(board.target, fault))
        with pytest.raises(nk.Error, match=message):
            remote.run(X)
        with pytest.raises(nk.Error, match="load it again"):
            remote.run(X)
        assert_runs(healthy)
    assert_nothing_left(place.folder)


def test_a_killed_program_is_reported(place):
    with nk.connect(place.url) as board:
        remote = board.load(dense(board.target))
        (process,) = programs_in(place.folder)
        os.kill(process, signal.SIGKILL)
        with pytest.raises(nk.Error, match=r"signal 9|status 255"):
            remote.run(X)


def test_closing_the_board_ends_a_call_in_another_thread(place):
    with nk.connect(place.url) as board:
        remote = board.load(faulty(board.target, "hang"))
        threading.Timer(0.2, board.close).start()
        with pytest.raises(nk.Error):
            remote.run(X)
    assert_nothing_left(place.folder)


def test_a_model_that_hangs_ends_with_its_client(place, tmp_path):
    with nk.connect(place.url) as board:
        faulty(board.target, "hang").save(tmp_path / "hang.kiln")
    script = (
        "import os, sys, threading, netkiln as nk\n"
        "remote = nk.connect(sys.argv[1]).load(sys.argv[2])\n"
        "threading.Timer(0.2, os._exit, [7]).start()\n"
        "remote.run({'x': [[1, 2, 3, 4]]})"
    )
    assert subprocess.run([sys.executable, "-c", script, place.url, tmp_path / "hang.kiln"]).returncode == 7
    assert_nothing_left(place.folder)


def test_a_frozen_program_is_given_up(agent):
    with nk.connect(agent.url) as board:
        remote = board.load(dense(board.target))
        remote._runner._channel.seconds = 0.5  # only now, since loading may be slow on a busy machine
        (process,) = programs_in(agent.folder)
        os.kill(process, signal.SIGSTOP)
        with pytest.raises(nk.Error, match="did not answer in time"):
            remote.run(X)
    assert_nothing_left(agent.folder)


LOADED = Frame(Kind.DONE, pack(1, 32)).encode() + Frame(Kind.DONE).encode()
ANSWERS = {
    "garbled": b"Segmentation fault\n",
    "over the limit": b"NK\x01\x02\xff\xff\xff\xff",
    "out of turn": Frame(Kind.RUN).encode(),
    "no check": LOADED + Frame(Kind.FAILED, pack(10**6, 0, 0)).encode(),
    "cannot have the shape": LOADED + Frame(Kind.TENSOR, pack(1, 1, -2, 3)).encode(),
    "too large": LOADED + Frame(Kind.TENSOR, pack(1, 1, 2**60, 3)).encode(),
    "size that was announced": LOADED + Frame(Kind.TENSOR, pack(1, 1, 2, 3)).encode() + Frame(Kind.DATA).encode(),
    r": \?\[2J": Frame(Kind.ERROR, b"\x1b[2J").encode(),
}


@pytest.mark.parametrize("message", ANSWERS)
def test_a_board_that_answers_garbage(qemu, message, tmp_path, monkeypatch):
    (tmp_path / "answer").write_bytes(ANSWERS[message])
    write_script(tmp_path / "qemu-ppc", f"cat {tmp_path}/answer; cat >/dev/null")
    put_first_on_path(monkeypatch, tmp_path)
    with nk.connect(qemu.url) as board, pytest.raises(nk.Error, match=message):
        board.load(dense(board.target)).run(X)
    assert_nothing_left(qemu.folder)


def test_signs_of_life_do_not_buy_time_for_ever(qemu, impatient, tmp_path, monkeypatch):
    (tmp_path / "busy").write_bytes(Frame(Kind.BUSY).encode())
    write_script(tmp_path / "qemu-ppc", f"while cat {tmp_path}/busy; do sleep 0.05; done")
    put_first_on_path(monkeypatch, tmp_path)
    with nk.connect(qemu.url, timeout=0.1) as board, pytest.raises(nk.Error, match="did not answer in time"):
        board.load(dense(board.target))
    assert_nothing_left(qemu.folder)


def test_a_program_for_the_wrong_cpu_is_reported(qemu, tmp_path, monkeypatch):
    write_script(tmp_path / "qemu-ppc", f'exec {require("qemu-s390x")} "$@"')
    put_first_on_path(monkeypatch, tmp_path)
    with nk.connect(qemu.url) as board, pytest.raises(nk.Error, match="Invalid ELF image"):
        board.load(dense(board.target))


def test_a_missing_qemu_names_what_installs_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nk.Error, match="apt-get install qemu-user"):
        nk.connect("qemu://powerpc")
