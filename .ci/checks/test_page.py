"""The page of `--html`, in Chromium. This needs `chromium` on the PATH and Playwright for Python."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from playwright.sync_api import sync_playwright

from netkiln.demo import HELD_OUT_PATH, MODEL_PATH
from tests.frontends.onnx_models import floats, make_model

MARKUP = "</td></svg><script>document.title='run'</script><img src='x.png'> &amp; " + "long" * 60
BLOCKS = 250


def netkiln(folder, *arguments):
    subprocess.run([sys.executable, "-m", "netkiln", *map(str, arguments)], cwd=folder, check=True)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser, tmp_path):
    """Fails the test if the page asks for anything but itself, or if the browser complains."""
    page, address, events = browser.new_page(offline=True), (tmp_path / "page.html").as_uri(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    yield lambda: page.goto(address) and page
    assert events == [address]
    page.close()


def is_in_view(element):
    """And not under the headings, which stay at the top."""
    return element.evaluate(
        "e => { const r = e.getBoundingClientRect(); return e.contains(document.elementFromPoint(r.x + 200, r.y + 5)) }"
    )


def test_500_kernels_with_markup_in_their_names(tmp_path, open_page):
    nodes, last = [], MARKUP
    for n in range(BLOCKS):
        nodes += [
            helper.make_node("MatMul", [last, "w"], [f"a{n}"], name=MARKUP if n == 7 else f"up{n}"),
            helper.make_node("Relu", [f"a{n}"], [f"b{n}"]),
            helper.make_node("MatMul", [f"b{n}", "w"], [f"c{n}"], name=f"down{n}"),
            helper.make_node("Add", [f"c{n}", last], [f"d{n}"]),
            helper.make_node("Tanh", [f"d{n}"], [last := f"e{n}"]),
        ]
    onnx.save(make_model(nodes, {MARKUP: floats(16, 64)}, [last], {"w": floats(64, 64) / 8}), tmp_path / "m.onnx")
    netkiln(tmp_path, "bench", "m.onnx", "--seconds", 0.05, "--profile", "--html", "page.html")
    page = open_page()
    assert page.title() == "m.onnx - netkiln"
    assert page.locator("script, img").count() == 0
    assert page.locator("#graph tr[id]").count() == page.locator("#roofline circle").count() == 2 * BLOCKS
    assert page.locator(".port .name").first.inner_text() == MARKUP
    assert MARKUP in page.locator("#kernel-14").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.locator("#roofline circle").last.click()
    assert is_in_view(page.locator("tr:target"))
    page.locator("#kernel-499 .reads a", has_text="497").click()
    row = page.locator("#kernel-497")
    assert is_in_view(row)
    assert "'e248' (Tanh)" not in row.inner_text()
    row.locator("summary").click()
    assert "'e248' (Tanh)" in row.inner_text()
    assert row.locator("svg").bounding_box()["height"] == row.bounding_box()["height"]  # the lanes have no gap


def test_a_quantized_model_has_every_section(tmp_path, open_page):
    (tmp_path / "samples").mkdir()
    np.save(tmp_path / "samples" / "digits.npy", np.load(HELD_OUT_PATH)["images"][:32])
    netkiln(tmp_path, "quantize", MODEL_PATH, "--samples", "samples", "-o", "m.kiln")
    netkiln(tmp_path, "inspect", MODEL_PATH, "--calibration", "m.calibration.json", "--html", "page.html")
    page = open_page()
    assert page.locator("h2").all_inner_texts() == ["Time", "Roofline", "Fused graph", "Error per layer"]
    assert "/conv2/Conv" in page.locator("#errors").inner_text()
    assert max(bar.bounding_box()["width"] for bar in page.locator("#errors .bar div").all()) > 100
    plot, roof = (page.locator(selector).bounding_box() for selector in (".roofline", ".roofline polyline"))
    assert plot["y"] < roof["y"] < roof["y"] + roof["height"] < plot["y"] + plot["height"]
