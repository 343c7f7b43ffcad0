"""What a board keeps between connections."""

import os

import pytest

import netkiln as nk
from tests.remote.boards import assert_nothing_left, assert_runs, dense, put_first_on_path, require, write_script


def deploy(url, seed, columns=3):
    with nk.connect(url) as board:
        remote = board.load(dense(board.target, seed, columns))
        assert_runs(remote, seed, columns)
    return remote


def test_sends_only_what_the_board_lacks(place):
    deploy(place.url, seed=10)
    assert deploy(place.url, seed=10).bytes_sent == 0
    retrained = deploy(place.url, seed=11)
    assert retrained.bytes_sent == retrained.artifact.weights.nbytes


def test_the_store_is_private_and_damaged_files_are_sent_again(place):
    deploy(place.url, seed=0)
    store = place.folder / "netkiln-store"
    assert not any(path.stat().st_mode & 0o077 for path in (store, *store.iterdir()))
    for path in store.iterdir():
        contents = path.read_bytes()
        path.unlink()
        path.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
        path.chmod(0o700)
    remote = deploy(place.url, seed=0)
    assert remote.bytes_sent > remote.artifact.weights.nbytes
    assert deploy(place.url, seed=0).bytes_sent == 0


def test_the_store_is_bounded(qemu, monkeypatch):
    monkeypatch.setenv("NETKILN_STORE_MB", "1")
    store = qemu.folder / "netkiln-store"
    deploy(qemu.url, seed=0)
    abandoned, unrelated = store / f".{'0' * 64}.weights.1.tmp", store / "notes"
    for path in (abandoned, unrelated):
        path.touch(0o600)
        os.utime(path, (0, 0))
    for seed, columns in [(0, 100_000), (0, 20_000), (1, 20_000), (2, 20_000)]:
        deploy(qemu.url, seed, columns)
        assert sum(path.stat().st_size for path in store.iterdir()) <= 2**20
    assert deploy(qemu.url, 2, 20_000).bytes_sent == 0
    assert deploy(qemu.url, 0, 20_000).bytes_sent > 0
    assert not abandoned.exists()
    unrelated.unlink()


def test_a_full_disk_is_reported(qemu, tmp_path, monkeypatch):
    write_script(tmp_path / "qemu-ppc", f'ulimit -f 10; exec {require("qemu-ppc")} "$@"')
    put_first_on_path(monkeypatch, tmp_path)
    with pytest.raises(nk.Error, match=r"cannot store the weights in .* disk full"):
        deploy(qemu.url, seed=3, columns=20_000)
    assert_nothing_left(qemu.folder)
