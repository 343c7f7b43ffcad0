"""What a configuration can ask for beside scheduling: warm-up, the response cache and ragged batches."""

import asyncio

import numpy as np
import pytest

from netkiln.serve.messages import Request
from tests.serve.python_models import CONFIG, in_event_loop, infer, run, serving, write

RECORDING = """
def execute(self, requests):
    self.seen.append([each.inputs()[0].as_numpy().tolist() for each in requests])
    return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array([[str(self.seen)]], object))]) for _ in requests]
"""
PORTS = """max_batch_size: 4 input { name: "x" data_type: TYPE_INT32 dims: -1 }
output { name: "y" data_type: TYPE_STRING dims: 1 }"""
COUNTING = "self.seen.append(1)\nlen(self.seen)"


def sample(source, more="batch_size: 1", name="x"):
    tensor = f"data_type: TYPE_INT32 dims: 2 {source}"
    return f'model_warmup {{ name: "s" {more} inputs {{ key: "{name}" value {{ {tensor} }} }} }}'


@in_event_loop
async def test_warm_up_runs_before_the_first_request(tmp_path):
    samples = sample("zero_data: true", "batch_size: 2 count: 2") + sample('input_data_file: "f"')
    write(tmp_path, "m", RECORDING, PORTS + samples)
    (tmp_path / "m/warmup").mkdir()
    (tmp_path / "m/warmup/f").write_bytes(np.int32([7, 8, 9]).tobytes())
    async with serving(tmp_path) as core:
        response = await infer(core, Request("m", inputs={"x": np.int32([[1]])}))
        assert response.outputs["y"].item().decode() == str([[[[0, 0]]] * 2] * 2 + [[[[7, 8]]], [[[1]]]])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (sample("random_data: true", name="z"), "has no input 'z'"),
        (sample('input_data_file: "absent"'), "cannot read"),
        (sample('input_data_file: "../config.pbtxt"'), "must lie in"),
        (sample("random_data: true"), "sample 's' failed: model 'm' failed"),
    ],
)
@in_event_loop
async def test_a_warm_up_that_fails_fails_the_load(tmp_path, config, words):
    write(tmp_path, "m", config=PORTS + config)
    async with serving(tmp_path) as core:
        assert words in core.failures["m"]


@in_event_loop
async def test_the_cache_answers_equal_requests_until_a_reload(tmp_path):
    write(tmp_path, "m", config=CONFIG + "response_cache { enable: true }")
    write(tmp_path, "caller")
    async with serving(tmp_path, response_cache_bytes=3000) as core:
        assert [await run(core, "m", COUNTING) for _ in range(2)] == ["1", "1"]
        assert await run(core, "caller", f"call('m', {COUNTING!r})") == "1"
        assert await run(core, "m", COUNTING, parameters={"user": "other"}) == "2"
        statistics = core.catalog.find("m").statistics
        assert (statistics.cache_hit.count, statistics.cache_miss.count, statistics.success.count) == (2, 2, 4)
        for number in range(4):  # they push it out
            await run(core, "m", str(number))
        assert await run(core, "m", COUNTING) == "3"
        (tmp_path / "m/changed").touch()
        await core.control.load("m")
        assert await run(core, "m", COUNTING) == "1"


RAGGED = """g (float[n] x, int32[{0}] made, int32[b] counts) => (float[n] y, int32[b, m] seen) {{
    y = Add(x, x)
    rows = Shape(counts)
    one = Constant<value_ints = [1]>()
    rest = Constant<value_ints = [1, -1]>()
    flat = Reshape(made, rest)
    repeats = Concat<axis = 0>(rows, one)
    seen = Tile(flat, repeats)
}}"""
RAGGED_CONFIG = """max_batch_size: 3 dynamic_batching {{ max_queue_delay_microseconds: 60000000 }}
input {{ name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }}
output [{{ name: "y" data_type: TYPE_FP32 dims: -1 }}, {{ name: "seen" data_type: TYPE_INT32 dims: -1 }}]
batch_input [{{ kind: BATCH_{0} target_name: "made" data_type: TYPE_INT32 source_input: "x" }},
    {{ kind: BATCH_ELEMENT_COUNT target_name: "counts" data_type: TYPE_INT32 source_input: "x" }}]
batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "{1}" }}"""


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ELEMENT_COUNT", [2, 4, 1]),
        ("ACCUMULATED_ELEMENT_COUNT", [2, 6, 7]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 2, 6, 7]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [0, 0, 0, 0]),
        ("ITEM_SHAPE", [2, 4, 1]),
        ("ITEM_SHAPE_FLATTEN", [2, 4, 1]),
    ],
)
@in_event_loop
async def test_ragged_requests_share_a_batch(tmp_path, add, kind, expected):
    add("m", RAGGED.format("k, 1" if kind == "ITEM_SHAPE" else "k"), RAGGED_CONFIG.format(kind, "x"))
    inputs = [np.random.rand(1, size).astype(np.float32) for size in (2, 4, 1)]
    async with serving(tmp_path) as core:
        responses = await asyncio.gather(*(infer(core, Request("m", inputs={"x": x})) for x in inputs))
    for x, response in zip(inputs, responses, strict=True):
        assert response.outputs["y"].tolist() == (2 * x).tolist()
        assert response.outputs["seen"].tolist() == [expected]


@in_event_loop
async def test_a_batch_output_needs_its_source(tmp_path, add):
    add("m", RAGGED.format("k"), RAGGED_CONFIG.format("ELEMENT_COUNT", "absent"))
    async with serving(tmp_path) as core:
        assert "config.pbtxt:6: a batch_output needs one source_input" in core.failures["m"]
