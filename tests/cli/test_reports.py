"""--html and --trace. A browser opens the page in .ci/checks."""

import json
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from netkiln.cli import pages
from netkiln.demo import MODEL_PATH
from netkiln.report.peaks import Peaks
from tests.frontends.onnx_models import floats, make_model, parse

MARKUP = "</title></style><script>alert(1)</script><img src=x>\"'&amp;"


class Page(HTMLParser):
    def __init__(self, path="page.html"):
        super().__init__()
        self.tags, self.ids, self.text = Counter(), set(), ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.ids.add(dict(attributes).get("id"))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def given_peaks(monkeypatch):
    monkeypatch.setattr(pages, "measure_peaks", lambda threads: Peaks(1e11, 1e10))


def test_bench_writes_a_page_and_a_trace_beside_its_json(netkiln):
    options = "--seconds", "0", "--profile", "--json", "--html", "page.html", "--trace", "trace.json"
    kernels = json.loads(netkiln("bench", MODEL_PATH, *options).out)["kernels"]
    page = Page()
    assert page.ids == {None, "time", "roofline", "graph", *(f"kernel-{n}" for n in range(len(kernels)))}
    assert all(node in page.text for kernel in kernels for node in kernel["nodes"])
    assert all(f"{kernel['milliseconds']:.4f}" in page.text for kernel in kernels)
    assert page.tags["polyline"] == 1

    events = [each for each in json.loads(Path("trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    run, *slices = events[: 1 + len(kernels)]
    assert [each["cat"] for each in slices] == [kernel["kind"] for kernel in kernels]
    ends = [each["ts"] + each["dur"] for each in slices]
    assert [*(each["ts"] for each in slices), run["dur"]] == pytest.approx([0, *ends])
    first = [each["dur"] for each in events if each["args"].get("kernel") == 0]
    assert np.median(first) == pytest.approx(1e3 * kernels[0]["milliseconds"])


def test_a_quantized_model_shows_its_errors_and_names_stay_text(netkiln, given_peaks):
    x, node = floats(8, 256), helper.make_node("MatMul", [MARKUP, "w"], ["y"], name=MARKUP)
    onnx.save(make_model([node], {MARKUP: x}, ["y"], {"w": floats(256, 256)}), "<b>.onnx")
    Path("samples").mkdir()
    np.save("samples/x.npy", x)
    (layer,) = json.loads(netkiln("quantize", "<b>.onnx", "--samples", "samples", "-o", "m.kiln", "--json").out)[
        "layers"
    ]
    for model in (["<b>.onnx", "--calibration", "m.calibration.json"], ["m.kiln"]):
        assert netkiln("inspect", *model, "--html", "page.html").status == 0
        page = Page()
        assert f"{MARKUP}{layer['error']:.2%}{layer['precision']}" in page.text
        assert not page.tags.keys() & {"script", "img", "b"}
    assert "does not run the code in a .kiln file" in page.text
    netkiln("compile", "<b>.onnx", "-o", "m.kiln")
    netkiln("inspect", "m.kiln", "--html", "page.html")
    assert "errors" not in Page().ids


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", ["--target", "powerpc"], "compiled for powerpc"),
        ("g (float[n] x) => (float[k, 7] y) { s = Constant<value_ints = [-1, 7]>() y = Reshape(x, s) }", [], "made up"),
        ("g (float[2] x) => (float[2] y) { y = Identity(x) }", [], "Latency"),
    ],
)
def test_the_graph_is_drawn_even_with_nothing_to_time(netkiln, given_peaks, text, options, words):
    onnx.save(parse(text), "m.onnx")
    assert netkiln("inspect", "m.onnx", *options, "--html", "page.html").status == 0
    assert words in Page().text
    assert Page().ids & {"time", "roofline", "graph"} == {"graph"}


def test_a_page_cannot_replace_the_model(netkiln):
    Path("m.onnx").write_bytes(MODEL_PATH.read_bytes())
    assert "replace the model" in netkiln("inspect", "m.onnx", "--html", "m.onnx").status
    assert "no folder" in netkiln("bench", "m.onnx", "--trace", "no/trace.json").status
