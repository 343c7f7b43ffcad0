"""How a configuration is completed, and what is said of the fields that have no effect."""

import asyncio

import numpy as np
import pytest
from google.protobuf import text_format

from netkiln.serve.completion import complete
from netkiln.serve.config import ModelConfig, as_json
from netkiln.serve.http.reading import read_raw_request
from netkiln.serve.ignored import ignored_fields
from netkiln.serve.messages import Request, ServeError
from tests.serve.python_models import infer
from tests.serve.test_core import SCALE, call, in_event_loop, started

ROWS = "g (float[b, 2] x) => (float[b, 2] y) { y = Add(x, x) }"
VECTOR = "g (float[n] x) => (float[n] y) { y = Add(x, x) }"
SCALARS = "g (float[2] x, float t) => (float y) { p = Mul(x, t) y = ReduceSum<keepdims = 0>(p) }"
RUNNING_SUM = "g (float[b, 1] x) => (float[b, 1] y) { axis = Constant<value_int = 0>() y = CumSum(x, axis) }"
DOUBLED_ROWS = "g (float[b, 2] x) => (float[c, 2] y) { y = Concat<axis = 0>(x, x) }"


def port(role, name, dims):
    return f'{role} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} }} '


def parsed(text):
    return text_format.Parse(f'name: "m" {text}', ModelConfig())


@pytest.mark.parametrize(
    ("model", "written", "max_batch_size", "preferred", "dims"),
    [
        (ROWS, "", 4, [4], [2]),
        (ROWS, "max_batch_size: 8", 8, [8], [2]),
        (ROWS, "max_batch_size: 1", 1, None, [2]),
        (ROWS, "dynamic_batching { preferred_batch_size: 16 }", 16, [16], [2]),
        (ROWS, port("input", "x", [2]), 4, [4], [2]),
        (ROWS, port("input", "x", [-1, 2]), 0, None, [-1, 2]),
        (ROWS, "max_batch_size: 8 " + port("input", "x", [2]) + port("output", "y", [2]), 8, None, [2]),
        (DOUBLED_ROWS, "", 0, None, [-1, 2]),
        (VECTOR, "", 4, [4], [1]),
        (SCALARS, "", 0, None, [1]),
    ],
)
@in_event_loop
async def test_an_onnx_model_is_completed(tmp_path, add, model, written, max_batch_size, preferred, dims):
    add("m", model, written)
    core = await started(tmp_path)
    config = as_json(core.catalog.find("m").config)
    await core.stop()
    assert config["max_batch_size"] == max_batch_size
    assert config.get("dynamic_batching", {}).get("preferred_batch_size") == preferred
    assert config["output"][0]["dims"] == dims
    assert config["output"][0].get("reshape") == ({"shape": []} if model == VECTOR else None)


@in_event_loop
async def test_a_completed_model_takes_its_own_shapes_too(tmp_path, add):
    add("vector", VECTOR)
    add("weighted", "g (float[b, 2] x, float[2] w) => (float[b, 2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    core = await started(tmp_path)
    assert await call(core, "vector", [[1], [2]]) == [[2], [4]]
    assert await call(core, "vector", [1, 2]) == [2, 4]
    assert await call(core, "vector", []) == []
    raw, _ = read_raw_request("vector", "", np.ones(3, np.float32).tobytes(), core.catalog.find("vector").signature)
    assert (await infer(core, raw)).outputs["y"].tolist() == [2, 2, 2]
    assert list(core.catalog.find("weighted").signature.inputs) == ["x"]
    assert await call(core, "weighted", [[3, 3]]) == [[3, 6]]
    inputs = {"x": np.ones((1, 2), np.float32), "w": np.array([5, 6], np.float32)}
    assert (await infer(core, Request("weighted", inputs=inputs))).outputs["y"].tolist() == [[5, 6]]
    await core.stop()


@in_event_loop
async def test_a_scalar_is_a_tensor_of_one_element(tmp_path, add):
    add("written", SCALARS, port("input", "x", [2]) + port("input", "t", [1]) + port("output", "y", [1, 1]))
    add("unwritten", SCALARS)
    core = await started(tmp_path)
    for name, t, y in [("written", [2], [[6]]), ("unwritten", [2], [6]), ("unwritten", 2, 6)]:
        inputs = {"x": np.array([1, 2], np.float32), "t": np.array(t, np.float32)}
        assert (await infer(core, Request(name, inputs=inputs))).outputs["y"].tolist() == y
    await core.stop()


@in_event_loop
async def test_a_guessed_batch_neither_mixes_requests_nor_limits_them(tmp_path, add):
    add("sums", RUNNING_SUM)
    add("joins", SCALE.format(2), "dynamic_batching {}")
    add("limited", SCALE.format(2), "max_batch_size: 4")
    core = await started(tmp_path)
    assert await asyncio.gather(*(call(core, "sums", [[1], [1]]) for _ in range(20))) == [[[1], [2]]] * 20
    assert await asyncio.gather(*(call(core, "joins", [[1]] * n) for n in (1, 9, 1, 1))) == [
        [[2]] * n for n in (1, 9, 1, 1)
    ]
    assert sorted(core.catalog.find("joins").statistics.batches) == [1, 2, 9]
    with pytest.raises(ServeError, match="batch size is 5"):
        await call(core, "limited", [[1]] * 5)
    await core.stop()


def test_defaults_are_spelled_out_as_triton_spells_them():
    plain = parsed("sequence_batching {} optimization { input_pinned_memory { enable: false } }")
    oldest = parsed("max_batch_size: 4 sequence_batching { oldest {} } instance_group [{}, { kind: KIND_MODEL }]")
    complete(plain), complete(oldest)
    assert [(each.name, each.count) for each in plain.instance_group] == [("m", 1)]
    assert not {"direct", "oldest"} & as_json(plain)["sequence_batching"].keys()
    assert (plain.optimization.input_pinned_memory.enable, plain.optimization.output_pinned_memory.enable) == (0, 1)
    assert oldest.sequence_batching.oldest.preferred_batch_size == [4]
    groups = as_json(oldest)["instance_group"]
    assert [(each["name"], each["kind"]) for each in groups] == [("m_0", "KIND_CPU"), ("m_1", "KIND_MODEL")]


@pytest.mark.parametrize(
    ("kind", "text", "ignored"),
    [
        ("python", 'parameters { key: "own" } response_cache { enable: false } input { format: FORMAT_NCHW }', []),
        ("python", 'parameters { key: "EXECUTION_ENV_PATH" }', ["the parameter EXECUTION_ENV_PATH"]),
        ("compiled", 'parameters { key: "intra_op_thread_count" value { string_value: "2" } }', []),
        ("compiled", 'parameters { key: "execution_mode" }', ["the parameter execution_mode"]),
        ("compiled", "optimization { graph { level: 1 } eager_batching: true }", ["graph", "eager_batching"]),
        ("compiled", "input [{ is_shape_tensor: true }, { is_shape_tensor: true }]", ["input.is_shape_tensor"]),
        ("python", 'instance_group { rate_limiter { priority: 1 } host_policy: "a" }', ["rate_limiter", "host_policy"]),
        ("python", 'runtime: "r" metric_tags { key: "k" } batch_input {}', ["metric_tags", "batch_input", "runtime"]),
        ("python", "sequence_batching { state { use_growable_memory: true } }", ["state.use_growable_memory"]),
        ("python", "sequence_batching { iterative_sequence: true }", ["iterative_sequence"]),
        ("python", "dynamic_batching { default_queue_policy { allow_timeout_override: true } }", ["allow_timeout"]),
        ("python", "dynamic_batching { max_queue_delay_microseconds: 1 }", ["max_queue_delay_microseconds"]),
        ("python", "dynamic_batching { priority_queue_policy { key: 3 } }", ["priority_queue_policy"]),
        ("ensemble", 'instance_group {} ensemble_scheduling { step { model_namespace: "n" } }', ["group", "namespace"]),
    ],
)
def test_a_field_without_effect_is_named(kind, text, ignored):
    found = ignored_fields(parsed(text), parsed(text), kind)
    assert len(found) == len(ignored)
    for words, each in zip(ignored, found, strict=True):
        assert words in each
