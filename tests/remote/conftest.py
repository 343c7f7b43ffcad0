import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.remote.boards import TOKEN, agent_process, put_first_on_path, require, ssh_server


class Place(NamedTuple):
    url: str
    folder: Path  # that holds its store


@pytest.fixture
def qemu():
    require("qemu-ppc")
    return Place("qemu://powerpc", Path(os.environ["NETKILN_CACHE_DIR"]))


@pytest.fixture(scope="session")
def shared_agent(tmp_path_factory):
    require("qemu-ppc")
    folder = tmp_path_factory.mktemp("agent")
    with agent_process(folder) as process:
        yield Place(process.url, folder)


@pytest.fixture
def agent(shared_agent, monkeypatch):
    monkeypatch.setenv("NETKILN_TOKEN", TOKEN)
    return shared_agent


@pytest.fixture(scope="session")
def shared_sshd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sshd")
    with ssh_server(folder) as url:
        yield Place(url, folder)


@pytest.fixture
def ssh(shared_sshd, monkeypatch):
    put_first_on_path(monkeypatch, shared_sshd.folder / "bin")
    return shared_sshd


@pytest.fixture
def impatient(monkeypatch):
    """Gives up on an answer 2 s after the timeout."""
    monkeypatch.setattr("netkiln.remote.board._LEAST_PATIENCE", 0)


@pytest.fixture(params=["qemu", "agent", "ssh"])
def place(request):
    return request.getfixturevalue(request.param)
