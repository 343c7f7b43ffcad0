"""Which target suits a board, and which models it can run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Self

from netkiln.base import cpu, features
from netkiln.base.errors import UnsupportedError
from netkiln.formats.fields import field, items
from netkiln.formats.kiln import Manifest
from netkiln.remote.protocol import ProtocolError

EMULATORS = {
    "aarch64": "qemu-aarch64",
    "arm": "qemu-arm",
    "powerpc": "qemu-ppc",
    "riscv64": "qemu-riscv64",
    "s390x": "qemu-s390x",
    "x86_64": "qemu-x86_64",
}
_BASE_TARGETS = {"arm": "armv7", "x86_64": "x86-64"}


@dataclass(frozen=True)
class Processor:
    architecture: str
    target: str
    lacks: tuple[str, ...] = ()  # features, as far as they are known

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, description: bytes) -> Self:
        with suppress(RecursionError, ValueError):
            fields = json.loads(description)
            processor = cls(
                field(fields, "architecture", str), field(fields, "target", str), items(fields, "lacks", str)
            )
            if processor.target.isprintable():  # messages quote it
                return processor
        raise ProtocolError("its description of the CPU cannot be read")

    def check_runs(self, manifest: Manifest) -> None:
        advice = f"Compile it with the target '{self.target}', which is board.target."
        if cpu.architecture_of(manifest.triple) != self.architecture or "linux" not in manifest.triple:
            name = manifest.target if "linux" in manifest.triple else manifest.triple
            raise UnsupportedError(f"the model was compiled for {name}, but the board is {self.target}. {advice}")
        if missing := [each for each in features.needed(manifest.features) if each in self.lacks]:
            raise UnsupportedError(
                f"the model was compiled for {manifest.target}, but the board lacks {', '.join(missing)}. {advice}"
            )


def detect(system: str, machine: str, cpuinfo: str) -> Processor:
    """From `uname -s`, `uname -m` and /proc/cpuinfo."""
    architecture = "powerpc" if machine == "ppc64" else cpu.architecture_of(machine)
    if system != "Linux" or architecture not in EMULATORS:
        raise UnsupportedError(
            f"the board is {system} on {machine}, but netkiln needs Linux on one of {', '.join(EMULATORS)}"
        )
    target = _BASE_TARGETS.get(architecture, architecture)
    if (has := features.in_cpuinfo(architecture, cpuinfo)) is None:
        return Processor(architecture, target)
    if architecture == "x86_64":
        target = cpu.x86_level(has)
    changes = [f"+{name}" for name in features.worth_using(target, has)]
    if architecture == "arm" and "vfp3" not in has:
        raise UnsupportedError("the board's ARM CPU lacks VFPv3 floating point, which netkiln needs")
    if architecture == "arm" and "neon" not in has:
        changes = ["-neon", "-d32"]
    target += f" -mattr={','.join(changes)}" if changes else ""
    lacks = tuple(name for name in features.DETECTABLE.get(architecture, ()) if name not in has)
    return Processor(architecture, target, lacks)


def emulated_by(launcher: Sequence[str]) -> Processor | None:
    """The CPU of the qemu in a command, if there is one."""
    programs = [PurePath(word).name.removesuffix("-static") for word in launcher]
    for architecture, emulator in EMULATORS.items():
        if emulator in programs:
            return Processor(architecture, _BASE_TARGETS.get(architecture, architecture))
    if unknown := [each for each in programs[:1] if each.startswith("qemu-")]:
        raise UnsupportedError(f"netkiln has no target for {unknown[0]}, only for {', '.join(EMULATORS.values())}")
    return None
