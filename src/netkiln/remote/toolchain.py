"""Compiles C and links static programs for any target, with the compiler and the musl of the `ziglang` package."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from netkiln.base.errors import FileError, UnsupportedError
from netkiln.base.extras import missing_extra
from netkiln.lang.target import Target
from netkiln.remote.build_cache import cached

C_FOLDER = Path(__file__).parent / "c"
RUNTIME = C_FOLDER / "runtime.c"

# The C code is not where the time goes, so it keeps to each architecture's base CPU, and zig builds musl only once.
_ZIG_TARGETS = {
    "x86_64": ("x86_64-linux-musl", "x86_64"),
    "aarch64": ("aarch64-linux-musl", "generic"),
    "arm": ("arm-linux-musleabihf", "generic+v7a+vfp3d16-neon-d32"),
    "riscv64": ("riscv64-linux-musl", "baseline_rv64"),
    "powerpc": ("powerpc-linux-musleabihf", "ppc"),
    "s390x": ("s390x-linux-musl", "z10"),
}
_COMPILE_FLAGS = ("-std=c11", "-O2", "-g0", "-fPIC", "-ffunction-sections", "-fdata-sections", "-Wall", "-Wextra")
LINK_FLAGS = ("-O2", "-g0", "-static", "-s", "-Wl,--gc-sections")
_OUTPUT = "output"
_PATIENCE_SECONDS = 3


def target_flags(target: Target) -> list[str]:
    """What tells `zig cc` to build for `target`."""
    if "linux" not in target.triple:
        raise UnsupportedError(f"programs are built for Linux, not {target.triple}. Name a target, such as 'aarch64'.")
    triple, cpu = _ZIG_TARGETS[target.architecture]
    return ["-target", triple, f"-mcpu={cpu}"]


def compile_c(
    target: Target, source: Path, defines: Mapping[str, object] | None = None, *, text: str | None = None
) -> bytes:
    """The object file of `source`, or of `text` in its place. It may include the headers there and in `C_FOLDER`."""
    flags = [*target_flags(target), *_COMPILE_FLAGS, *(f"-D{name}={value}" for name, value in (defines or {}).items())]
    # zig works on copies, so that no path of this machine enters the object or the cache's key.
    files = {
        path.name: path.read_bytes() for folder in (C_FOLDER, source.parent) for path in sorted(folder.glob("*.h"))
    }
    files[source.name] = source.read_bytes() if text is None else text.encode()
    return _zig(["cc", *flags, "-c", source.name, "-o", _OUTPUT], files)


def archive(members: Mapping[str, bytes]) -> bytes:
    """A static library of object files, by name."""
    return _zig(["ar", "--format=gnu", "rcsD", _OUTPUT, *members], members)


def link(
    target: Target, sources: Sequence[Path], objects: Sequence[bytes], defines: Mapping[str, object] | None = None
) -> bytes:
    """A stripped static program. One that calls a model needs `RUNTIME`, and the artifact's `code` and `pool_code`."""
    parts = [*(compile_c(target, source, defines) for source in sources), *objects]
    files = {f"part{position}.o": part for position, part in enumerate(parts)}
    with _explaining_delay(f"Linking for {target.name}. The first time builds its C library, which takes a minute."):
        return _zig(["cc", *target_flags(target), *LINK_FLAGS, *files, "-o", _OUTPUT], files)


def _zig_version() -> str:
    try:
        return metadata.version("ziglang")
    except metadata.PackageNotFoundError:
        raise missing_extra("cross", "building a program") from None


def _zig(arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    ingredients = [ascii((_zig_version(), arguments, list(files))).encode(), *files.values()]
    return cached(ingredients, lambda: _run_zig(arguments, files))


def _run_zig(arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="netkiln-") as folder:
            for name, contents in files.items():
                Path(folder, name).write_bytes(contents)
            # zig's global cache keeps musl. Its local one would keep every program, without bound.
            environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": str(Path(folder, "cache"))}
            command = [sys.executable, "-m", "ziglang", *arguments]
            result = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
            if result.returncode:
                reason = result.stderr.decode(errors="replace").strip()[:2000] or f"exit status {result.returncode}"
                raise FileError(f"zig could not build the program: {reason}")
            return Path(folder, _OUTPUT).read_bytes()
    except OSError as error:
        raise FileError(f"cannot build the program in '{tempfile.gettempdir()}': {error.strerror or error}") from None


@contextmanager
def _explaining_delay(explanation: str) -> Iterator[None]:
    """Speaks only on a terminal, and only if the block is slow."""
    timer = threading.Timer(_PATIENCE_SECONDS, lambda: os.isatty(2) and print(explanation, file=sys.stderr))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
