"""Triton's recorded replies and its own clients, from the folder that NETKILN_REFERENCE names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import perf_analyzer
from benchmarks.servers import NETKILN, running

REFERENCE = Path(os.environ["NETKILN_REFERENCE"])
EXAMPLE = Path(__file__).parents[2] / "examples/bls/models"


@pytest.fixture(scope="module")
def server():
    with running(
        [*NETKILN, "--model-control-mode=explicit", "--load-model=*", "--allow-client-shm=true"],
        REFERENCE / "triton/models",
    ) as started:
        yield started


def last_line(script, *arguments):
    result = subprocess.run([sys.executable, REFERENCE / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()[-1]


def test_every_recorded_case_passes(server):
    assert last_line("triton/replay.py", f"http://127.0.0.1:{server.http}") == "78 passed, 0 failed"


def test_the_bls_client_passes_with_tritons_models(server):
    assert last_line("acceptance/bls_client.py", "-u", f"127.0.0.1:{server.http}") == "PASS"


def test_the_bls_client_passes_with_the_example():
    with running(NETKILN, EXAMPLE) as server:
        assert last_line("acceptance/bls_client.py", "-u", f"127.0.0.1:{server.http}") == "PASS"


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("model", ["addsub_python", "batcher", "accumulator", "ensemble"])
def test_perf_analyzer_completes_a_run(server, model, protocol):
    rate, _ = perf_analyzer.measure(model, protocol, getattr(server, protocol), connections=4, seconds=2)
    assert rate > 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_perf_analyzer_uses_shared_memory(server, protocol):
    port = getattr(server, protocol)
    assert perf_analyzer.measure("addsub_python", protocol, port, 4, 2, "--shared-memory", "system")[0] > 0
