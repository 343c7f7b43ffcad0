"""Other people's packages and models on `netkiln.onnxruntime`: `python -m benchmarks.drop_in [NAME ...]`.

Each runs in two processes that take turns, one with the real ONNX Runtime and one with netkiln in its place.
`pip install rapidocr-onnxruntime magika piper-tts xgboost-cpu lightgbm onnxmltools` brings them.
"""

import argparse
import multiprocessing
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

_LINES = (
    "The kiln is fired at dawn",
    "Invoice 2048: 17 bricks, 3.50 each",
    "Keep this side up",
    "Glaze dries in two days",
)
_TEXT = "A kiln turns soft clay into hard brick. It takes a day to fire, and two more to cool."
_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_TOLERANCE = 1e-3  # of the largest number. Sound is rounded to 16 bits, and a vocoder magnifies the last place
_FEATURES = 20


def _rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page, engine = Image.new("RGB", (720, 320), "white"), RapidOCR()
    ImageDraw.Draw(page).multiline_text((30, 30), "\n".join(_LINES), "black", ImageFont.load_default(36), spacing=30)
    return lambda: engine(np.asarray(page))[0]


def _magika(folder):
    from magika import Magika

    library, engine = Path(sysconfig.get_path("stdlib")), Magika()
    files = [path for pattern in ("a*.py", "*.txt", "lib-dynload/_s*.so") for path in sorted(library.glob(pattern))]
    return lambda: [(str(each.output.label), each.score) for each in map(engine.identify_path, files)]


def _piper(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(hf_hub_download(*_PIPER), hf_hub_download(_PIPER[0], f"{_PIPER[1]}.json"))
    without_noise = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [each.audio_float_array for each in voice.synthesize(_TEXT, without_noise)]


def _table(rows, seed):
    x = np.random.default_rng(seed).standard_normal((rows, _FEATURES), np.float32)
    signal = x[:, 0] + x[:, 1] * x[:, 2] + np.sin(3 * x[:, 3]) + x[:, 4:].sum(1) / 4
    x[np.abs(x) < 0.02] = np.nan
    return x, np.digitize(signal, [-0.6, 0.6])


def _train(kind, folder):
    """Three classes, from 500 trees in all."""
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    (x, y), types = _table(3000, 0), [("X", FloatTensorType([None, _FEATURES]))]
    if kind == "forest":
        from skl2onnx import to_onnx
        from sklearn.ensemble import RandomForestClassifier

        model = to_onnx(RandomForestClassifier(500, n_jobs=-1, random_state=0).fit(np.nan_to_num(x), y), x[:1])
    elif kind == "xgboost":
        from xgboost import XGBClassifier

        model = onnxmltools.convert_xgboost(XGBClassifier(n_estimators=167).fit(x, y), initial_types=types)
    else:
        from lightgbm import LGBMClassifier

        trained = LGBMClassifier(n_estimators=167, verbose=-1).fit(x, y)
        model = onnxmltools.convert_lightgbm(trained, initial_types=types, zipmap=False)
    (folder / f"{kind}.onnx").write_bytes(model.SerializeToString())


def _trees(kind, rows, folder):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / f"{kind}.onnx")
    return partial(session.run, None, {"X": _table(rows, 1)[0]})


_KINDS = "forest", "xgboost", "lightgbm"
CASES = {"rapidocr": _rapidocr, "magika": _magika, "piper": _piper}
CASES |= {f"{kind}-{rows}": partial(_trees, kind, rows) for kind in _KINDS for rows in (10_000, 1)}


def _serve(name, folder, is_ours, pipe):
    if is_ours:
        from netkiln.onnxruntime import install

        install()
    call = CASES[name](folder)
    result = call()
    assert is_ours == ("onnxruntime_pybind11_state" not in Path("/proc/self/maps").read_text())
    pipe.send(result)
    while pipe.recv():
        times, deadline = [], time.perf_counter() + 0.2
        while time.perf_counter() < deadline:
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        time.sleep(0.1)  # until its threads stop spinning
        pipe.send(median(times))


def difference(ours, theirs):
    """The largest among their floats, relative to each array's largest. All else must be equal."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = np.array(list(ours.values())), np.array(list(theirs.values()))
    if isinstance(theirs, list | tuple):
        return max((difference(*pair) for pair in zip(ours, theirs, strict=True)), default=0.0)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    if theirs.dtype.kind == "f":
        return float(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-30))
    return 0.0 if np.array_equal(ours, theirs) else np.inf


def race(name, folder, rounds):
    context, pipes = multiprocessing.get_context("spawn"), []
    for is_ours in (True, False):
        pipe, far_end = context.Pipe()
        context.Process(target=_serve, args=(name, folder, is_ours, far_end), daemon=True).start()
        far_end.close()
        pipes.append(pipe)
    error = difference(*(pipe.recv() for pipe in pipes))
    times = [[pipe.send(True) or pipe.recv() for pipe in pipes] for _ in range(rounds)]
    for pipe in pipes:
        pipe.send(False)
    ratios = sorted(theirs / ours for ours, theirs in times)
    speed = (
        f"{median(ours for ours, _ in times) * 1e3:.4g} | {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
    print(f"| `{name}` | {speed} | {error:.0e} |", flush=True)
    return error <= _TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for kind in _KINDS:
            if any(name.startswith(kind) for name in arguments.names):
                _train(kind, Path(folder))
        print("| Name | netkiln, ms | Against ONNX Runtime | Largest difference |\n|---|---|---|---|")
        if differing := [name for name in arguments.names if not race(name, Path(folder), arguments.rounds)]:
            raise SystemExit(f"the results differ for {', '.join(differing)}")


if __name__ == "__main__":
    main()
