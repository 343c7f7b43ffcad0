"""transformers against eager PyTorch: `python -m benchmarks.pytorch_transformers [generate] [train] [wait]`.

The method is that of `benchmarks.speed`. Each engine has a process, and the device is `netkiln compat`'s `npu`.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import speed, worker
from benchmarks.agreement import TOLERANCE
from benchmarks.engines import Arrays, Load

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
QUESTION, NEW_TOKENS, BATCH = "Explain why the sky is blue.", 64, (8, 64)


def _start(device: str, threads: int) -> tuple[Any, Any]:
    import torch

    if device == "npu":
        from netkiln.compat import finder

        finder.install()
        import torch_npu  # noqa: F401
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return torch, transformers


def _decoder(device: str, dtype: str, threads: int) -> tuple[Any, Callable[[int], Any]]:
    _, transformers = _start(device, threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=dtype).to(device)
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(DECODER), [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    return model, lambda count: model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)


def load_generator(device: str, dtype: str, path: Path, threads: int) -> Callable[[Arrays], Arrays]:
    generate = _decoder(device, dtype, threads)[1]
    return lambda inputs: {"tokens": generate(NEW_TOKENS).cpu().numpy()}


def load_trainer(device: str, compiles: str, path: Path, threads: int) -> Callable[[Arrays], Arrays]:
    """A step is both passes, with dropout, and AdamW. The result is the first loss, without dropout."""
    torch, transformers = _start(device, threads)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    forward = torch.compile(model, backend="netkiln") if compiles else model
    update = torch.compile(optimizer.step, backend="netkiln") if compiles == "all" else optimizer.step
    first: Arrays = {}

    def step(inputs: Arrays) -> Arrays:
        batch = {name: torch.from_numpy(each).to(device) for name, each in inputs.items()}
        if not first:
            with torch.no_grad():
                first["loss"] = forward(**batch).loss.cpu().numpy()
            model.train()
        forward(**batch).loss.backward()
        update()
        optimizer.zero_grad()
        return first

    return step


def race(loads: dict[str, Load], inputs: Arrays, threads: int, rounds: int) -> list[Arrays]:
    """Prints the first engine's time over each one's, and gives their outputs."""
    with ExitStack() as stack:
        started = {
            name: stack.enter_context(worker.start(load, Path(), threads, inputs)) for name, load in loads.items()
        }
        times: dict[str, list[float]] = {name: [] for name in loads}
        for _ in range(rounds):
            for name, (_, timer) in started.items():
                times[name].append(timer(1.0))
    report(times)
    return [outputs for outputs, _ in started.values()]


def report(times: dict[str, list[float]]) -> None:
    for name, own in times.items():
        ratios = [first / each for first, each in zip(next(iter(times.values())), own, strict=True)]
        print(f"| {name} | {median(own):.3g} s | {speed.spread(ratios)} |", flush=True)


def generate(threads: int, rounds: int) -> None:
    for dtype in ("float32", "bfloat16"):
        loads = {
            f"{NEW_TOKENS} tokens, {dtype}, {each}": partial(load_generator, each, dtype) for each in ("cpu", "npu")
        }
        theirs, ours = (each["tokens"][0, -NEW_TOKENS:] for each in race(loads, {}, threads, rounds))
        agreeing = int(np.cumprod(theirs == ours).sum())
        print(f"The first {agreeing} tokens are the same.")
        assert agreeing == NEW_TOKENS or dtype != "float32", "the texts differ"


def train(threads: int, rounds: int) -> None:
    random = np.random.default_rng(0)
    lengths = random.integers(BATCH[1] // 2, BATCH[1] + 1, (BATCH[0], 1))
    inputs = {
        "input_ids": random.integers(1000, 20000, BATCH),
        "attention_mask": (np.arange(BATCH[1]) < lengths).astype(np.int64),
        "labels": random.integers(2, size=BATCH[0]),
    }
    setups = {
        "eager": ("cpu", ""),
        "npu": ("npu", ""),
        "model compiled": ("cpu", "model"),
        "all compiled": ("cpu", "all"),
    }
    loads = {f"training step, {name}": partial(load_trainer, *setup) for name, setup in setups.items()}
    losses = [float(each["loss"]) for each in race(loads, inputs, threads, rounds)]
    assert max(losses) - min(losses) <= TOLERANCE * losses[0], f"the losses differ: {losses}"


def first_token(backend: str, threads: int) -> tuple[float, int]:
    model, run = _decoder("cpu", "float32", threads)
    began = time.perf_counter()
    model.forward = _start("cpu", threads)[0].compile(model.forward, backend=backend)
    token = int(run(1)[0, -1])
    return time.perf_counter() - began, token


def wait(threads: int, rounds: int) -> None:
    """Each trial has a new process. The first fills the cache."""

    def trial(backend: str) -> tuple[float, int]:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(first_token, backend, threads).result()

    expected, backends = trial("netkiln")[1], ("aot_eager", "netkiln")
    trials = [[trial(backend) for backend in backends] for _ in range(rounds)]
    assert all(token == expected for each in trials for _, token in each), "the tokens differ"
    report({f"first token, {name}": [each[n][0] for each in trials] for n, name in enumerate(backends)})


def main() -> None:
    parts = {each.__name__: each for each in (generate, train, wait)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(speed.cpu_name(), "\n\n| Case | Time | Speed over the first's |\n|---|---|---|")
    for name in arguments.parts:
        parts[name](arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
