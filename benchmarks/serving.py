"""The server's speed: `python -m benchmarks.serving triton REPOSITORY COMMAND` or `... batching`.

`triton` compares with a real Triton on the same repository, over HTTP with wrk and over gRPC with perf_analyzer.
`batching` serves MiniLM with and without dynamic batching, and checks every reply.
"""

import argparse
import asyncio
import json
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import uvloop

import netkiln as nk
from benchmarks import agreement, models, perf_analyzer
from benchmarks.servers import NETKILN, Client, Server, running

CONNECTIONS = 16
TOKENS = 16
Figures = tuple[float, float]  # requests a second, and the 99th percentile of latency in milliseconds
Contestants = dict[str, Callable[[float], Figures]]  # each runs for so many seconds

_ADDENDS = [np.arange(16) / 4, np.full(16, 2.0)]
_ADDSUB = json.dumps(
    {
        "inputs": [
            {"name": f"INPUT{number}", "datatype": "FP32", "shape": [16], "data": values.tolist()}
            for number, values in enumerate(_ADDENDS)
        ]
    }
)


def compare(title: str, contestants: Contestants, rounds: int, seconds: float) -> None:
    """The ratio is the first's rate to the second's."""
    figures: dict[str, list[Figures]] = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            figures[name].append(contestants[name](seconds))
    ratios = [first[0] / second[0] for first, second in zip(*figures.values(), strict=True)]
    print(f"{title}: {median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f} over {rounds} rounds)")
    for name, runs in figures.items():
        rate, tail = map(median, zip(*runs, strict=True))
        print(f"  {name:10} {rate:8,.0f} requests/s   p99 {tail:7.2f} ms", flush=True)


def with_wrk(server: Server, model: str, seconds: float) -> Figures:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        print(f"wrk.method = 'POST'\nwrk.body = '{_ADDSUB}'", file=script, flush=True)
        load = ["-t1", f"-c{CONNECTIONS}", f"-d{max(1, round(seconds))}s", "--latency", "-s", script.name]
        url = f"http://127.0.0.1:{server.http}/v2/models/{model}/infer"
        report = subprocess.run(["wrk", *load, url], capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    tail, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]), float(tail) * {"us": 1e-3, "ms": 1, "s": 1e3}[unit]


def with_perf_analyzer(server: Server, model: str, seconds: float) -> Figures:
    return perf_analyzer.measure(model, "grpc", server.grpc, CONNECTIONS, seconds)


async def check_addsub(server: Server, model: str) -> None:
    client = await Client.connect(server.http)
    for _ in range(100):  # this warms it up too
        _, body = await client.post(f"/v2/models/{model}/infer", _ADDSUB.encode())
    client.close()
    outputs = {each["name"]: each["data"] for each in json.loads(body).get("outputs", [])}
    if outputs != {"OUTPUT0": np.add(*_ADDENDS).tolist(), "OUTPUT1": np.subtract(*_ADDENDS).tolist()}:
        raise RuntimeError(f"{model} gave {body!r}")


def beside_triton(options: argparse.Namespace) -> None:
    loaded = ["addsub_python", "addsub_other", "bls_fp32"]
    flags = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in loaded)]
    with (
        running([*NETKILN, *flags], options.repository) as ours,
        running([*shlex.split(options.command), *flags], options.repository) as theirs,
    ):
        servers = {"netkiln": ours, "Triton": theirs}
        for model in options.model or ["addsub_python", "bls_fp32"]:
            for server in servers.values():
                uvloop.run(check_addsub(server, model))
            for protocol in options.protocol or ["http", "grpc"]:
                load = with_wrk if protocol == "http" else with_perf_analyzer
                contestants = {name: partial(load, server, model) for name, server in servers.items()}
                compare(f"{model} over {protocol}", contestants, options.rounds, options.seconds)


def sentences(count: int) -> list[tuple[bytes, np.ndarray]]:
    """Requests that all differ, each with the output that the model gives for it alone."""
    model, random = nk.compile(models.path("minilm")), np.random.default_rng(0)
    cases = []
    for _ in range(count):
        ids = random.integers(1000, 30_000, (1, TOKENS))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        inputs = [
            {"name": name, "datatype": "INT64", "shape": array.shape, "data": array.tolist()}
            for name, array in feed.items()
        ]
        [expected] = model.run(feed).values()
        body = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
        cases.append((body.encode(), expected.ravel()))
    return cases


async def embed(server: Server, model: str, cases: list[tuple[bytes, np.ndarray]], seconds: float) -> Figures:
    latencies = []
    began = time.perf_counter()

    async def call_repeatedly(own: list[tuple[bytes, np.ndarray]]) -> None:
        client = await Client.connect(server.http)
        while (sent := time.perf_counter()) < began + seconds:
            body, expected = own[len(latencies) % len(own)]
            status, reply = await client.post(f"/v2/models/{model}/infer", body)
            latencies.append(time.perf_counter() - sent)
            if status != 200:
                raise RuntimeError(f"{model} gave {reply!r}")
            given = np.frombuffer(reply[-expected.nbytes :], expected.dtype)
            if not np.abs(given - expected).max() <= agreement.TOLERANCE * np.abs(expected).max():
                raise RuntimeError(f"{model} gave a caller the wrong reply")
        client.close()

    await asyncio.gather(*(call_repeatedly(cases[number::CONNECTIONS]) for number in range(CONNECTIONS)))
    return len(latencies) / (time.perf_counter() - began), 1000 * float(np.percentile(latencies, 99))


def batching(options: argparse.Namespace) -> None:
    cases = sentences(4 * CONNECTIONS)
    batcher = f"dynamic_batching {{ max_queue_delay_microseconds: {options.delay} }}"
    configs = {"batched": f"max_batch_size: {CONNECTIONS} {batcher}", "single": ""}  # a batch size alone would join too
    with tempfile.TemporaryDirectory() as repository:
        for name, config in configs.items():
            Path(repository, name, "1").mkdir(parents=True)
            Path(repository, name, "1", "model.onnx").symlink_to(models.path("minilm"))
            Path(repository, name, "config.pbtxt").write_text(config)
        with running(NETKILN, Path(repository)) as server:

            def load(model: str, seconds: float) -> Figures:
                return uvloop.run(embed(server, model, cases, seconds))

            contestants = {name: partial(load, name) for name in configs}
            for warm_up in contestants.values():
                warm_up(0.3)
            compare(f"MiniLM at {TOKENS} tokens, with dynamic batching", contestants, options.rounds, options.seconds)
    print("Each reply was its caller's own.")


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--seconds", type=float, default=2, help="of each server's turn in a round")
    common.add_argument("--rounds", type=int, default=5)
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    triton = commands.add_parser("triton", parents=[common])
    triton.add_argument("repository", type=Path, help="with addsub_python, addsub_other and bls_fp32")
    triton.add_argument("command", help="starts Triton; may hold {repository}, {http}, {grpc} and {metrics}")
    triton.add_argument("--model", action="append", choices=["addsub_python", "bls_fp32"])
    triton.add_argument("--protocol", action="append", choices=["http", "grpc"])
    triton.set_defaults(run=beside_triton)
    batched = commands.add_parser("batching", parents=[common])
    batched.add_argument("--delay", type=int, default=0, help="max_queue_delay_microseconds")
    batched.set_defaults(run=batching)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
