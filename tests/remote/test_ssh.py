import shutil
import subprocess

import pytest

import netkiln as nk
from netkiln.lang.targets import host
from netkiln.remote.ssh import posix_checksum
from tests.remote.boards import assert_nothing_left, assert_runs, dense, free_port, put_first_on_path, write_script


def test_detects_the_cpu(ssh):
    assert nk.connect(ssh.url).target.split()[0] == host().name


def test_a_folder_is_only_a_name(ssh, tmp_path):
    folder = tmp_path / "it's a $(touch escaped); `touch escaped` *"
    with nk.connect(f"{ssh.url}{folder}") as board:
        assert_runs(board.load(dense(board.target)))
    assert len(list((folder / "netkiln-store").iterdir())) == 2


def test_a_folder_that_cannot_be_used_is_reported(ssh, tmp_path):
    (tmp_path / "netkiln-store").symlink_to(tmp_path)
    with nk.connect(f"{ssh.url}{tmp_path}") as board, pytest.raises(nk.Error, match="cannot keep files in"):
        board.load(dense(board.target))


def test_passes_on_what_ssh_says(ssh):
    with pytest.raises(nk.Error, match="Connection refused"):
        nk.connect(f"ssh://127.0.0.1:{free_port()}")


@pytest.fixture
def mock_ssh(tmp_path, monkeypatch):
    """Replaces ssh with a script, and gives a URL whose store is in the test's folder."""

    def install(script):
        write_script(tmp_path / "bin" / "ssh", script)
        put_first_on_path(monkeypatch, tmp_path / "bin")
        return f"ssh://127.0.0.1{tmp_path}"

    return install


def test_needs_only_the_oldest_utilities_and_bears_a_talkative_login(mock_ssh, tmp_path):
    (tmp_path / "tools").mkdir()
    for name in ("cat", "chmod", "cksum", "dd", "mkdir", "mv", "rm", "sh", "touch", "uname"):
        (tmp_path / "tools" / name).symlink_to(shutil.which(name))
    with nk.connect(mock_ssh(f"printf 'Welcome!'; PATH={tmp_path}/tools; exec sh")) as board:
        assert_runs(board.load(dense(board.target)))
        assert board.load(dense(board.target)).bytes_sent == 0


def test_a_full_disk_is_reported(mock_ssh, tmp_path):
    with nk.connect(mock_ssh("ulimit -c 0; ulimit -f 10; exec sh")) as board:
        with pytest.raises(nk.Error, match=r"cannot store the program in .* disk full"):
            board.load(dense(board.target))
        assert_nothing_left(tmp_path)


@pytest.mark.parametrize(("script", "message"), [("exec yes", "without end"), ("echo No entry", "status 0")])
def test_a_login_that_gives_no_shell(mock_ssh, script, message):
    with pytest.raises(nk.Error, match=message):
        nk.connect(mock_ssh(script))


def test_a_login_that_says_nothing(mock_ssh, impatient):
    with pytest.raises(nk.Error, match="did not answer in time"):
        nk.connect(mock_ssh("cat >/dev/null"), timeout=0.1)


@pytest.mark.parametrize(
    "rest", ["-oProxyCommand=x", "-l@host", "me@-v", "a b", "$(id)", "`id`@host", "host;id", "me:pw@host", "host\n", ""]
)
def test_names_that_could_be_options_or_commands_never_reach_ssh(mock_ssh, tmp_path, rest):
    mock_ssh(f"touch {tmp_path}/started")
    with pytest.raises(nk.Error, match="must have the form"):
        nk.connect(f"ssh://{rest}")
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("data", [b"", b"a", bytes(range(256)) * 300])
def test_the_checksum_is_that_of_cksum(data):
    assert posix_checksum(data) == int(subprocess.check_output("cksum", input=data).split()[0])
