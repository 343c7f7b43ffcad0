"""The board protocol, as a client and an agent read it. The other side is a script in memory, and nothing starts."""

import hashlib
from pathlib import Path

import numpy as np

from fuzz.targets import SEPARATOR, join, mode_of
from fuzz.targets.kiln import MANIFEST
from netkiln.base.errors import Error, InputError
from netkiln.formats.kiln import Artifact
from netkiln.remote.agent import serve_client
from netkiln.remote.authentication import admit_client, prove_to_agent
from netkiln.remote.channel import Channel
from netkiln.remote.detection import Processor, detect
from netkiln.remote.protocol import BoardError, Frame, Kind, Seal, pack
from netkiln.remote.runner import Runner
from netkiln.remote.streams import HangUp, Stream

SPARE_BYTES = 2**20
RUNNER, DESCRIPTION, AGENT, CPUINFO, STRANGER, IMPOSTOR = range(6)
AS_IS, SEALED = 64, 128  # flags in the mode

_KEY = bytes(32)
_PROCESSOR = Processor("aarch64", "aarch64 -mattr=+dotprod", ("sve",))


class _Script(Stream):
    """Gives its bytes a few at a time, and then hangs up."""

    def __init__(self, data: bytes) -> None:
        self._pieces = (data[start : start + 61] for start in range(0, len(data), 61))

    def read(self, seconds: float) -> bytes:
        if (piece := next(self._pieces, None)) is None:
            raise HangUp("the script has ended")
        return piece

    def write(self, data: bytes, seconds: float) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        pass


class _Launched(Exception):
    """The agent would now start the program."""


class _Machine:
    """Stands in for the agent's machine and its store."""

    def __init__(self) -> None:
        self.store = self

    def processor(self) -> Processor:
        return _PROCESSOR

    def find_program(self, digest: bytes) -> None:
        return None

    def add_program(self, program: bytes) -> Path:
        return Path()

    def launch(self, program: Path, seconds: float) -> Channel:
        raise _Launched


def script(mode: int, *frames: tuple[Kind, bytes]) -> bytes:
    return join(mode, *(bytes([kind]) + payload for kind, payload in frames))


def seeds() -> list[bytes]:
    loading = [(Kind.DONE, pack(2, 64)), (Kind.NEED, b""), (Kind.BUSY, b""), (Kind.DONE, b"")]
    outputs = [(Kind.TENSOR, pack(2, 1, 1, 4)), (Kind.DATA, bytes(8)), (Kind.TENSOR, pack(3, 1)), (Kind.DATA, b"\1")]
    session = [*loading, *outputs, (Kind.DONE, b""), (Kind.DATA, pack(9, 8, 7))]
    upload = [(Kind.PROGRAM, pack(2) + hashlib.sha256(b"ab").digest()), (Kind.DATA, b"a"), (Kind.DATA, b"b")]
    handshake = [(Kind.CHALLENGE, bytes(32)), (Kind.PROOF, bytes(32))]
    return [
        script(RUNNER, *session),
        script(RUNNER, *loading, (Kind.FAILED, pack(1, 5, 2))),
        script(RUNNER | SEALED, *session),
        join(RUNNER | AS_IS, b"".join(Frame(*each).encode() for each in session)),
        script(DESCRIPTION | SEALED, (Kind.DONE, _PROCESSOR.encode())),
        script(AGENT | SEALED, (Kind.DESCRIBE, b"")),
        script(AGENT | SEALED, *upload),
        join(CPUINFO, b"x86_64\nflags : cx16 popcnt lahf_lm pni sse4_1 sse4_2 ssse3\n"),
        join(CPUINFO, b"aarch64\nFeatures : asimddp sve\n"),
        join(CPUINFO, b"armv7l\nFeatures : vfpv3 neon vfpv4\n"),
        script(STRANGER, (Kind.PROOF, bytes(64))),
        script(IMPOSTOR, *handshake),
    ]


def _channel_of(data: bytes) -> Channel:
    mode, wire = mode_of(data), data[1:]
    if not mode & AS_IS:
        frames = [Frame(Kind(part[0] % len(Kind)), part[1:]) for part in wire.split(SEPARATOR) if part]
        wire = b"".join(map(Frame.encode, map(Seal(_KEY, _KEY).add_tag, frames) if mode & SEALED else frames))
    channel = Channel(_Script(wire), 60)
    channel.seal = Seal(_KEY, _KEY) if mode & SEALED else None
    return channel


def parse(data: bytes) -> None:
    try:
        _converse(mode_of(data) % AS_IS, _channel_of(data), data[1:])
    except _Launched:
        pass
    except Error as error:
        assert str(error).replace("\n", "").isprintable(), "a terminal would obey the other side"
        raise


def _converse(role: int, channel: Channel, text: bytes) -> None:
    if role == DESCRIPTION:
        processor = Processor.decode(channel.receive(Kind.DONE).payload)
        assert processor.target.isprintable() and hash(processor) is not None
    elif role == AGENT:
        serve_client(channel, _Machine())
    elif role == CPUINFO:
        machine, _, cpuinfo = text.decode(errors="replace").partition("\n")
        detect("Linux", machine if machine.isprintable() else "", cpuinfo)
    elif role in (STRANGER, IMPOSTOR):
        try:
            (admit_client if role == STRANGER else prove_to_agent)(channel, "a token that the script lacks")
        except BoardError:
            return
        raise AssertionError("the handshake passed without the token")
    else:
        runner = Runner(channel, Artifact(MANIFEST, b"", b"", np.zeros(8, np.uint8)), "the script")
        runner.set_up(None, 1)
        inputs, bound = [np.zeros((1, 3), np.float32), None], [None, None]
        try:
            outputs = runner.run(inputs, bound, 0)
        except InputError:  # one of the model's checks failed
            return
        assert [(each.dtype, each.ndim) for each in outputs.values()] == [
            (each.dtype, len(each.shape)) for each in MANIFEST.outputs
        ]
        runner.time(inputs, bound, 1, of_kernels=True)
