"""This machine as a board: behind `qemu://` and behind the agent."""

import hashlib
import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

from netkiln.base import system
from netkiln.base.errors import UnsupportedError
from netkiln.remote.channel import Channel
from netkiln.remote.detection import EMULATORS, Processor, detect, emulated_by
from netkiln.remote.store import Store
from netkiln.remote.streams import ProcessStream


class LocalTransport:
    def __init__(self, launcher: Sequence[str], processor: Processor | None = None) -> None:
        """Programs run as the last arguments of `launcher`, which may be empty."""
        processor = processor or emulated_by(launcher)
        self._processor = processor or detect(platform.system(), platform.machine(), system.cpuinfo())
        if launcher and not shutil.which(launcher[0]):
            advice = " Install it with 'sudo apt-get install qemu-user'." if "qemu" in launcher[0] else ""
            raise UnsupportedError(f"'{launcher[0]}' is not on the PATH.{advice}")
        self._launcher, self.store = launcher, Store()

    def processor(self) -> Processor:
        return self._processor

    def start(self, program: bytes, seconds: float) -> tuple[Channel, int]:
        stored = self.store.find_program(hashlib.sha256(program).digest())
        return self.launch(stored or self.store.add_program(program), seconds), 0 if stored else len(program)

    def launch(self, program: Path, seconds: float) -> Channel:
        command = [*self._launcher, str(program), str(self.store.folder), str(self.store.megabytes)]
        return Channel(ProcessStream(command, "the model's program"), seconds)


def under_qemu(name: str) -> LocalTransport:
    from netkiln.lang import targets

    target = targets.resolve(name)
    emulator = EMULATORS[target.architecture]
    found = shutil.which(emulator) or shutil.which(f"{emulator}-static") or emulator
    # Some versions emulate an old x86 unless told otherwise.
    launcher = [found, "-cpu", "max"] if target.architecture == "x86_64" else [found]
    return LocalTransport(launcher, Processor(target.architecture, target.name))
