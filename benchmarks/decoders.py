"""A language model's rates, memory and perplexity, beside llama.cpp and ONNX Runtime GenAI.

    python -m benchmarks.decoders REPOSITORY int4 int8 model.gguf genai/ genai/model.onnx

An engine is netkiln's `weights`, a GGUF file for llama-cpp-python (timed with and without flash attention), a folder
from GenAI's builder, or the ONNX file in it for netkiln.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import netkiln as nk

THREADS, PROMPT, SHORT, LONG, STEPS = 2, 512, 16, 2048, 48
CAPACITY = LONG + 256


def netkiln_engine(path):
    model = nk.load(path, threads=THREADS)
    session = model.session()
    return session.reset, lambda tokens: session.run({"input_ids": np.array([tokens])})["logits"][0, -1]


def llama_engine(path, flash):
    from llama_cpp import Llama, llama_get_logits_ith

    model = Llama(path, n_ctx=CAPACITY, n_threads=THREADS, n_threads_batch=THREADS, flash_attn=flash, verbose=False)

    def read(tokens):
        model.eval(tokens)
        return np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])

    return model.reset, read


def genai_engine(path):
    import onnxruntime_genai as genai

    config = genai.Config(path)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = genai.Model(config)
    limits, current = genai.GeneratorParams(model), {}
    limits.set_search_options(max_length=CAPACITY)

    def read(tokens):
        current["generator"].append_tokens(tokens)
        return current["generator"].get_logits()[0, -1]

    return lambda: current.update(generator=genai.Generator(model, limits)), read


def one_round(engine, tokens, scores):
    """In a process of its own."""
    kind, path = engine.split(":", 1)
    if kind in ("llama", "flash"):
        reset, read = llama_engine(path, kind == "flash")
    else:
        reset, read = (netkiln_engine if kind == "netkiln" else genai_engine)(path)

    def per_second(past, pieces):
        reset()
        for start in range(0, past, PROMPT):
            read(tokens[start : min(start + PROMPT, past)])
        start = time.perf_counter()
        for piece in pieces:
            read(piece).argmax()
        return sum(map(len, pieces)) / (time.perf_counter() - start)

    steps = [[token] for token in tokens[:STEPS]]
    results = {"long": per_second(LONG, steps), "short": per_second(SHORT, steps)}
    results["prompt"] = per_second(0, [tokens[:PROMPT]])
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    results["peak"] = int(status["VmHWM"].split()[0]) / 1e3
    return {**results, "perplexity": perplexity(reset, read, tokens)} if scores else results


def perplexity(reset, read, tokens):
    """Over eight windows, whose first halves are only context."""
    total, half = 0.0, PROMPT // 2
    for start in range(0, 8 * PROMPT, PROMPT):
        reset()
        for at in range(start + half, start + PROMPT):
            logits = read(tokens[start:at] if at == start + half else [tokens[at - 1]]).astype(np.float64)
            total += np.logaddexp.reduce(logits) - logits[tokens[at]]
    return float(np.exp(total / (8 * half)))


def engines_for(repository, names, folder):
    """By label: what `one_round` takes, and the bytes of its files."""
    engines = {}
    for number, name in enumerate(names):
        path = Path(name)
        if path.suffix == ".gguf":
            engines |= {f"{kind} {path.name}": (f"{kind}:{path}", path.stat().st_size) for kind in ("llama", "flash")}
        elif path.is_dir():
            engines[f"genai {path.name}"] = f"genai:{path}", sum(x.stat().st_size for x in path.glob("model.onnx*"))
        else:
            source = [name, "--state", "auto"] if path.suffix == ".onnx" else [f"hf://{repository}", "--weights", name]
            compiled = Path(folder, f"{number}.kiln")
            subprocess.run([sys.executable, "-m", "netkiln", "compile", *source, "-o", compiled], check=True)
            engines[f"netkiln {path.name}"] = f"netkiln:{compiled}", compiled.stat().st_size
    return engines


def main():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from netkiln.report.peaks import measure_peaks

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository")
    parser.add_argument("engines", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true")
    arguments = parser.parse_args()
    words = [word for name in ("objects", "execmodel", "exceptions", "types") for word in topics[name].split()]
    tokens = Tokenizer.from_file(hf_hub_download(arguments.repository, "tokenizer.json")).encode(" ".join(words)).ids
    script = "import json, sys, benchmarks.decoders as b; print(json.dumps(b.one_round(*json.load(sys.stdin))))"
    with tempfile.TemporaryDirectory() as folder:
        engines = engines_for(arguments.repository, arguments.engines, folder)
        rounds, bandwidths = {label: [] for label in engines}, []
        for number in range(arguments.rounds):
            bandwidths.append(measure_peaks(THREADS).bytes_per_second)
            for label, (engine, _) in engines.items():
                job = json.dumps([engine, tokens, arguments.perplexity and not number])
                output = subprocess.check_output([sys.executable, "-c", script], input=job, text=True)
                rounds[label].append(json.loads(output.splitlines()[-1]))
    bandwidth = statistics.median(bandwidths)
    print(f"Memory: {bandwidth / 1e9:.1f} GB/s. The rates are tokens a second, with the lowest and the highest.")
    print(f"| Engine | Step at {SHORT} | Step at {LONG:,} | Prompt | Bandwidth | File, MB | Peak, MB | Perplexity |")
    for label, (_, nbytes) in engines.items():
        series = {name: [each[name] for each in rounds[label]] for name in ("short", "long", "prompt", "peak")}
        medians = {name: statistics.median(numbers) for name, numbers in series.items()}
        rates = [
            f"{medians[n]:.0f} ({min(series[n]):.0f} to {max(series[n]):.0f})" for n in ("short", "long", "prompt")
        ]
        sizes = f"{medians['short'] * nbytes / bandwidth:.0%}", f"{nbytes / 1e6:.1f}", f"{medians['peak']:.0f}"
        score = rounds[label][0].get("perplexity")
        print("|", " | ".join([label, *rates, *sizes, f"{score:.2f}" if score else ""]), "|")


if __name__ == "__main__":
    main()
