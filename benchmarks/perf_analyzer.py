"""Triton's load generator. Newer tritonclient wheels lack it, so it is unpacked once into the user's cache.

It needs x86-64 Linux, and Debian's or Ubuntu's `apt-get` unless the system has libb64.
"""

import csv
import ctypes.util
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import platformdirs

CACHE = platformdirs.user_cache_path("netkiln-benchmarks") / "perf_analyzer-2.51"
# It links to CUDA's runtime, though it uses no GPU.
_WHEELS = {"tritonclient==2.51.0": "perf_analyzer", "nvidia-cuda-runtime-cu12==12.6.77": "libcudart.so.12"}


def install() -> Path:
    if (CACHE / "perf_analyzer").exists():
        return CACHE / "perf_analyzer"
    CACHE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
        folder = Path(scratch, "unpacked")
        folder.mkdir()
        subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", *_WHEELS], cwd=scratch, check=True)
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for member in archive.namelist():
                    if Path(member).name in _WHEELS.values():
                        (folder / Path(member).name).write_bytes(archive.read(member))
        if not ctypes.util.find_library("b64"):
            subprocess.run(["apt-get", "download", "-qq", "libb64-0d"], cwd=scratch, check=True)
            subprocess.run(["dpkg", "-x", next(Path(scratch).glob("*.deb")), scratch], check=True)
            library = next(Path(scratch).glob("usr/lib/**/libb64.so.0d"))
            (folder / library.name).write_bytes(library.read_bytes())
        (folder / "perf_analyzer").chmod(0o755)
        folder.rename(CACHE)
    return CACHE / "perf_analyzer"


def measure(model: str, protocol: str, port: int, connections: int, seconds: float, *flags: str) -> tuple[float, float]:
    """Requests a second, and the 99th percentile of latency in milliseconds."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.csv")
        # It takes three windows, each 1.2 times as long as asked. Any spread between them is accepted.
        timing = ["--measurement-interval", round(seconds * 1000 / 3.6), "--stability-percentage", 999]
        target = ["-m", model, "-i", protocol, "-u", f"127.0.0.1:{port}", "--concurrency-range", connections]
        command = [install(), *map(str, [*target, *timing]), "--input-data", "zero", "-f", report, *flags]
        environment = {**os.environ, "LD_LIBRARY_PATH": str(CACHE)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60 + 5 * seconds)
        if result.returncode or not report.exists():
            raise RuntimeError(f"perf_analyzer failed:\n{result.stdout}{result.stderr}")
        [row] = csv.DictReader(report.read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p99 latency"]) / 1000
