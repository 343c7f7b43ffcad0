"""`python -m fuzz [TARGET ...] [--seconds N]`. The corpus, and any input that shows a fault, stay in `build/fuzz`."""

import argparse
import importlib
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from random import Random

import atheris

from fuzz import mutation
from fuzz.targets import NAMES

FOLDER = Path("build/fuzz")
_LONGEST_INPUT = 2**14
_HANG_SECONDS = 60


def main() -> int:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(NAMES)}; by default all, in turn")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="try only this input")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(NAMES):
        parser.error(f"there is no target '{min(unknown)}'")
    if len(options.targets) == 1:
        fuzz(options.targets[0], options.seconds, options.replay)
    if options.replay:
        parser.error("--replay needs one target")
    command = [sys.executable, "-m", "fuzz", f"--seconds={options.seconds}"]
    failed = [name for name in options.targets or NAMES if subprocess.run([*command, name]).returncode]
    print(f"Faults in {', '.join(failed)}; the inputs are in {FOLDER}." if failed else "No faults.")
    return bool(failed)


def fuzz(name: str, seconds: int, replay: Path | None) -> None:
    """libFuzzer ends the process."""
    with atheris.instrument_imports(include=["netkiln"]):
        from fuzz.judging import judge

        target = importlib.import_module(f"fuzz.targets.{name}")
    corpus = FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "max_len": _LONGEST_INPUT,
        "timeout": _HANG_SECONDS,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), str(replay or corpus)]
    atheris.Setup(arguments, partial(judge, target), custom_mutator=_mutate)
    tracemalloc.start()  # once, since each start and stop leaks, and libFuzzer would blame the target
    atheris.Fuzz()


def _mutate(data: bytes, longest: int, seed: int) -> bytes:
    random = Random(seed)
    return atheris.Mutate(data, longest) if random.random() < 0.5 else mutation.mutate(data, random)[:longest]


if __name__ == "__main__":
    sys.exit(main())
