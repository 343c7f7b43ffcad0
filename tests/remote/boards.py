"""Boards to test with, all on this machine, and models to put on them."""

import os
import pwd
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.api.model import CompiledModel
from netkiln.lang.targets import resolve
from netkiln.remote.toolchain import compile_c

FOREIGN = ["aarch64", "armv7", "riscv64", "powerpc", "s390x"]
TOKEN = "a token for the tests"
X = {"x": np.arange(8, dtype=np.float32).reshape(2, 4)}

_reserved = []


def require(program):
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.fail(f"{program} is missing. 'sh scripts/install_test_tools.sh' fetches it.", pytrace=False)
    return path


def weights_of(seed, columns):
    return np.random.default_rng(seed).standard_normal((4, columns), np.float32)


@cache
def dense(target, seed=0, columns=3):
    x = ops.placeholder("x", ["batch", 4])
    return nk.compile(nk.Graph([x], {"y": x @ weights_of(seed, columns)}), target=target)


def assert_runs(remote, seed=0, columns=3):
    np.testing.assert_allclose(remote.run(X)["y"], X["x"] @ weights_of(seed, columns), atol=1e-5)


def faulty(target, fault):
    """A model whose code does `fault`: "crash" or "hang"."""
    code = compile_c(resolve(target), Path(__file__).with_name("faulty_entry.c"), {fault.upper(): 1})
    return CompiledModel(replace(dense(target).artifact, code=code), 1)


def programs_in(folder):
    """The processes that run a program from a store in `folder`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            words = path.read_text(errors="replace").split("\0")
            if any(word.startswith(f"{folder}/") and word.endswith(".program") for word in words):
                found.append(int(path.parent.name))
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def assert_nothing_left(folder):
    wait_until(lambda: not programs_in(folder))
    assert not list(Path(folder, "netkiln-store").glob(".*"))


def free_port():
    """It stays bound, so that the system gives it to nobody else. It refuses connections until a server takes it."""
    _reserved.append(keeper := socket.socket())
    keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    keeper.bind(("127.0.0.1", 0))
    return keeper.getsockname()[1]


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def agent_process(folder, launcher="qemu-ppc", token=TOKEN):
    """The process has the agent's `url`, and what it said of the token as `advice`."""
    environment = {**os.environ, "NETKILN_TOKEN": token, "NETKILN_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", "netkiln", "agent", "--port", "0", "--launcher", launcher]
    with running(command, env=environment, stdout=subprocess.PIPE) as process:
        process.url = process.stdout.readline().split()[2]
        process.advice = process.stdout.readline()
        yield process


@contextmanager
def ssh_server(folder):
    """Gives its URL. `folder` gets the board's store, and `bin/ssh`, which knows the keys and reads no other file."""
    sshd, ssh, port = require("sshd"), require("ssh"), free_port()
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd will not start without it
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPermitUserRC no\nAuthenticationMethods publickey\n"
        f"LogLevel ERROR\nSetEnv NETKILN_CACHE_DIR={folder} HOME={folder}\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\nBatchMode yes\n"
        f"UserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile none\nRequestTTY force\n"
    )
    write_script(folder / "bin" / "ssh", f'exec "{ssh}" -F {folder}/ssh_config "$@"')

    def is_listening():
        assert server.poll() is None, "sshd did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([sshd, "-D", "-e", "-f", folder / "sshd_config"]) as server:
        wait_until(is_listening)
        yield f"ssh://{pwd.getpwuid(os.geteuid()).pw_name}@127.0.0.1:{port}"


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def put_first_on_path(monkeypatch, folder):
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
