import re
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netkiln as nk
from netkiln.remote import protocol
from netkiln.remote.program import runner_program
from netkiln.remote.protocol import Frame, Kind, ProtocolError, pack, take_frame
from netkiln.remote.toolchain import C_FOLDER
from tests.remote.boards import dense

frames = st.lists(st.builds(Frame, st.sampled_from(Kind), st.binary(max_size=40)), max_size=5)


def parse(data, step=1 << 20):
    buffer, found = bytearray(), []
    for start in range(0, len(data), step):
        buffer += data[start : start + step]
        while frame := take_frame(buffer):
            found.append(frame)
    return found


def encode(frames):
    return b"".join(frame.encode() for frame in frames)


def test_the_layout_is_fixed():
    assert Frame(Kind.RUN, pack(-2)).encode() == b"NK\x01\x08\x08\0\0\0\xfe" + b"\xff" * 7


def test_the_c_side_has_the_same_numbers():
    header = (C_FOLDER / "wire.h").read_text()
    numbers, number = {}, -1
    for name, stated in re.findall(r"^    WIRE_(\w+)(?: = (\d+))?,", header, re.MULTILINE):
        numbers[name] = number = int(stated) if stated else number + 1
    assert numbers == {kind.name: kind for kind in Kind if not Kind.CHALLENGE <= kind <= Kind.PROGRAM}
    assert f"WIRE_VERSION = {protocol.VERSION}, WIRE_MAX_DATA = 1 << {protocol.MAX_DATA.bit_length() - 1} " in header


@given(frames, st.integers(1, 50))
def test_frames_survive_any_division_of_the_stream(sent, step):
    assert parse(encode(sent), step) == sent


@given(frames, st.integers(0, 100), st.binary(min_size=1, max_size=8))
def test_damage_gives_frames_or_a_protocol_error(sent, position, junk):
    data = encode(sent)
    with suppress(ProtocolError):
        parse(data[:position] + junk + data[position + len(junk) :])


SET_UP = [Frame(Kind.SETUP, pack(1, 1000, 3, 1, 1, 1)), Frame(Kind.DATA, pack(4, 2, 4, 2))]
LOADED = encode([*SET_UP, Frame(Kind.WEIGHTS, pack(0, 0) + bytes(32))])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"not a frame", "garbled"),
        (b"NK\x09\x05\0\0\0\0", "version 1, not 9"),
        (b"NK\x01\x05\xff\xff\xff\xff", "over the limit"),
        (Frame(Kind.SETUP, pack(1)).encode(), "too short"),
        (encode([SET_UP[0], Frame(Kind.DATA, pack(3, 2, 4, 2))]), "no tensor has"),
        (encode([*SET_UP, Frame(Kind.WEIGHTS, pack(1, 0) + bytes(32)), Frame(Kind.DATA, b"x")]), "damaged"),
        (LOADED + Frame(Kind.PROOF).encode(), "out of turn"),
        (LOADED + Frame(Kind.RUN, pack(0, 0)).encode(), "too long"),
        (LOADED + Frame(Kind.TENSOR, pack(1, 1, 2, 4)).encode(), "takes 0 to 0"),
        (LOADED + Frame(Kind.TENSOR, pack(0, 1, 2**30, 4)).encode(), "too large"),
        (LOADED + encode([Frame(Kind.TENSOR, pack(0, 1, 1, 4)), Frame(Kind.DATA, bytes(17))]), "announced"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_runner_refuses_bad_frames(qemu, data, message, tmp_path):
    (tmp_path / "runner").write_bytes(runner_program(dense("powerpc").artifact))
    (tmp_path / "runner").chmod(0o700)
    result = subprocess.run(["qemu-ppc", tmp_path / "runner", tmp_path, "1"], input=data, capture_output=True)
    *_, last = (frame for frame in parse(result.stdout) if frame.kind != Kind.BUSY)
    assert (result.returncode, last.kind) == (1, Kind.ERROR)
    assert message in last.payload.decode()


@pytest.mark.parametrize(
    "url", [None, "", "powerpc", "http://host", "qemu://", "qemu://vax", "tcp://", "tcp://127.0.0.1:0", "tcp://a@b"]
)
def test_refuses_a_bad_url(url):
    with pytest.raises(nk.Error, match=r"URL|no target|a port is"):
        nk.connect(url)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "1", None])
def test_refuses_a_bad_timeout(timeout):
    with pytest.raises(nk.Error, match="timeout must be"):
        nk.connect("qemu://powerpc", timeout=timeout)
