"""The core with compiled models: configuration, batching, sequences, ensembles and model control."""

import asyncio
import functools
import json
import logging

import numpy as np
import pytest

import netkiln as nk
from netkiln.serve.config import as_json
from netkiln.serve.core import Core
from netkiln.serve.messages import Request, ServeError, Status
from netkiln.serve.options import Options
from netkiln.serve.scheduling import count_to_run
from tests.frontends.onnx_models import parse
from tests.serve.python_models import infer

SCALE = "g (float[b, n] x) => (float[b, n] y) {{ k = Constant<value_float = {}.0>() y = Mul(x, k) }}"
LOOK_UP = "g (int64[b, 1] x) => (float[b, 1] y) { t = Constant<value_floats = [5.0, 6.0]>() y = Gather(t, x) }"
TOTAL = """g (float[b, 1] x, float[b, 1] before) => (float[b, 1] y, float[b, 1] after)
    { y = Add(x, before) after = Identity(y) }"""
TOTAL_CONFIG = """max_batch_size: 2 sequence_batching {{ max_sequence_idle_microseconds: {} {}
    state {{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1 }} }}"""


def in_event_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 120))

    return run


async def started(folder, **options):
    core = Core(Options([folder], **{"control": "explicit", "load": ["*"], **options}))
    await core.start()
    return core


async def call(core, name, x, dtype=np.float32, **fields):
    return (await infer(core, Request(name, inputs={"x": np.array(x, dtype)}, **fields))).outputs["y"].tolist()


@in_event_loop
async def test_a_model_describes_itself_and_requests_are_checked(tmp_path, add):
    add("double", SCALE.format(2))
    (tmp_path / "saved/3").mkdir(parents=True)
    nk.compile(parse(SCALE.format(3))).save(tmp_path / "saved/3/model.kiln")
    core = await started(tmp_path)
    assert await call(core, "saved", [[1, 2]] * 100) == [[3, 6]] * 100
    config = as_json(core.catalog.find("double").config)
    assert (config["platform"], config["input"][0]["dims"]) == ("onnxruntime_onnx", [-1])
    for name, x, dtype, fields, words in [
        ("double", [1], np.float32, {}, r"shape \[1\].*\[-1, -1\]"),
        ("double", [[1]], np.int8, {}, "INT8.*FP32"),
        ("double", [[1]], np.float32, {"outputs": ("z",)}, "no output 'z'"),
        ("double", [[1]], np.float32, {"version": "2"}, "version 2 is not found"),
        ("../double", [[1]], np.float32, {}, "not a model's name"),
    ]:
        with pytest.raises(ServeError, match=words):
            await call(core, name, x, dtype, **fields)
    await core.stop()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@in_event_loop
async def test_files_from_windows_work(tmp_path, add, encoding):
    config = '# caf\u00e9\r\nmax_batch_size: 2\r\noutput [{ name: "y" label_filename: "labels.txt" }]\r\n'
    add("model", SCALE.format(2), config.encode(encoding))
    (tmp_path / "model/labels.txt").write_bytes("caf\u00e9\r\n\r\ntea\r\n".encode(encoding))
    core = await started(tmp_path)
    assert core.catalog.find("model").labels == {"y": ["caf\u00e9", "", "tea"]}
    await core.stop()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("max_batch: 2", 'no field named "max_batch"'),
        ('input [{ name: "x" data_type: TYPE_INT32 dims: [-1] }]', "float32.*in the model, but int32"),
        ('output [{ name: "z" data_type: TYPE_FP32 dims: [1] }]', "no output 'z'"),
        ('output [{ name: "y" label_filename: "gone.txt" }]', "no labels file"),
        ('backend: "tensorrt"', "not supported"),
        ("dynamic_batching { preferred_batch_size: [9] }", "preferred_batch_size"),
        ("version_policy { specific {} }", "names no version"),
    ],
)
@in_event_loop
async def test_a_mistake_is_reported_with_its_line_and_other_models_load(tmp_path, add, line, words):
    add("good", SCALE.format(2))
    add("bad", SCALE.format(2), f"# a comment\nmax_batch_size: 2\n{line}\n")
    core = await started(tmp_path)
    with pytest.raises(ServeError, match=rf"config\.pbtxt:3: .*{words}"):
        core.catalog.find("bad")
    assert [each["state"] for each in core.catalog.index()] == ["UNAVAILABLE", "READY"]
    assert not core.is_ready
    await core.control.unload("bad")
    assert core.is_ready
    await core.stop()


@in_event_loop
async def test_version_policies_and_gpu_settings(tmp_path, add, caplog):
    policies = {"all": "all {}", "two": "latest { num_versions: 2 }", "some": "specific { versions: [1, 10] }"}
    for name, policy in policies.items():
        for version in (1, 2, 10):
            add(name, SCALE.format(version), f"version_policy {{ {policy} }}", version)
    add("gpu", SCALE.format(2), "instance_group [{ kind: KIND_GPU count: 2 gpus: 0 }] optimization { cuda {} }")
    with caplog.at_level(logging.WARNING):
        core = await started(tmp_path)
    assert [[each.version for each in core.catalog.versions(name)] for name in policies] == [
        [1, 2, 10],
        [2, 10],
        [1, 10],
    ]
    assert [await call(core, "all", [[1]], version=version) for version in ("", "2")] == [[[10]], [[2]]]
    assert len(core.catalog.find("gpu").instances) == 2
    assert ["GPU" in record.message for record in caplog.records] == [True]
    await core.stop()


@in_event_loop
async def test_batches_join_alike_requests_and_a_bad_one_fails_alone(tmp_path, add):
    batching = "dynamic_batching { max_queue_delay_microseconds: 600000000 }"  # so a batch leaves only when it is full
    add("double", SCALE.format(2), f"max_batch_size: 4 {batching}")
    add("table", LOOK_UP, f"max_batch_size: 3 {batching}")
    add("patient", SCALE.format(2), "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 1000 }")
    core = await started(tmp_path)
    assert await call(core, "patient", [[1]]) == [[2]]
    rows = [[[n] * (1 + n % 2)] for n in range(16)]
    assert await asyncio.gather(*(call(core, "double", x) for x in rows)) == [[[2 * n for n in x[0]]] for x in rows]
    assert {size: each.count for size, each in core.catalog.find("double").statistics.batches.items()} == {4: 4}
    calls = (call(core, "table", [[n]], np.int64) for n in (0, 7, 1))
    first, bad, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (first, bad.status, last) == ([[5]], Status.INVALID_ARG, [[6]])
    await core.stop()


@in_event_loop
async def test_a_queue_has_priorities_a_bound_timeouts_and_cancellation(tmp_path, add):
    queue = "max_queue_size: 4 allow_timeout_override: true default_timeout_microseconds: 600000000"
    policy = f"priority_levels: 2 default_priority_level: 2 default_queue_policy {{ {queue} }}"
    add("model", SCALE.format(2), f"max_batch_size: 1 dynamic_batching {{ {policy} }}")
    core, answers = await started(tmp_path), []
    model, held = core.catalog.find("model"), []
    run = model.instances[0].execute
    model.instances[0].execute = lambda *arguments: held.append(arguments)

    def send(name, **fields):
        request = Request("model", inputs={"x": np.ones((1, 1), np.float32)}, **fields)
        core.submit(request, lambda response: answers.append((name, response.error and response.error.status)))
        return request

    send("running"), send("late", timeout_microseconds=1), send("usual"), send("gone").cancel()
    send("third"), send("fourth"), send("urgent", priority=1)
    with pytest.raises(ServeError, match="queue size of 4"):
        send("too many")
    await asyncio.sleep(0.05)
    model.instances[0].execute = run
    run(*held.pop())
    await core.stop()
    assert answers == [
        *[("gone", Status.CANCELLED), ("late", Status.UNAVAILABLE)],
        *[(name, None) for name in ("running", "urgent", "usual", "third", "fourth")],
    ]
    assert model.statistics.pending == 0


@pytest.mark.parametrize("policy", [None, "default_timeout_microseconds: 600000000", "allow_timeout_override: true"])
@in_event_loop
async def test_a_requests_timeout_can_only_shorten_a_default_that_allows_it(tmp_path, add, policy):
    batching = f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}" if policy else ""
    add("model", SCALE.format(2), f"max_batch_size: 1 {batching}")
    core = await started(tmp_path)
    model = core.catalog.find("model")
    model.scheduler.loads[0] += 100  # as if it were busy
    waiting = asyncio.ensure_future(call(core, "model", [[1]], timeout_microseconds=1))
    await asyncio.sleep(0.02)
    model.scheduler.loads[0] -= 100
    model.scheduler.dispatch()
    assert await waiting == [[2]]
    await core.stop()


@pytest.mark.parametrize(
    ("sizes", "is_closed", "is_overdue", "count"),
    [
        ([1], False, False, 0),
        ([1], True, False, 1),
        ([1, 1, 1], False, False, 2),
        ([1, 1, 1], False, True, 3),
        ([1, 1, 2, 1], False, False, 3),
        ([3, 2], False, False, 1),
        ([6], False, False, 1),
    ],
)
def test_a_batch_has_a_preferred_size_until_its_delay_is_over(sizes, is_closed, is_overdue, count):
    assert count_to_run(sizes, [2, 4], is_closed, is_overdue) == count


@pytest.mark.parametrize(
    ("strategy", "batches"),
    [
        ("oldest { max_candidate_sequences: 8 max_queue_delay_microseconds: 600000000 }", {4: 1}),
        (
            "oldest { max_candidate_sequences: 8 max_queue_delay_microseconds: 600000000 preferred_batch_size: 2 }",
            {2: 2},
        ),
        ("oldest { max_candidate_sequences: 1 max_queue_delay_microseconds: 1000 }", {1: 4}),
        ("direct { max_queue_delay_microseconds: 600000000 minimum_slot_utilization: 0.5 }", {2: 2}),
    ],
)
@in_event_loop
async def test_sequences_wait_to_share_a_batch(tmp_path, add, strategy, batches):
    add("model", SCALE.format(2), f"max_batch_size: 4 sequence_batching {{ {strategy} }}")
    core = await started(tmp_path)
    calls = (call(core, "model", [[n]], sequence_id=n, sequence_start=True, sequence_end=True) for n in (1, 2, 3, 4))
    assert await asyncio.gather(*calls) == [[[2]], [[4]], [[6]], [[8]]]
    assert {size: each.count for size, each in core.catalog.find("model").statistics.batches.items()} == batches
    await core.stop()


@pytest.mark.parametrize("strategy", ["direct {}", "oldest { max_candidate_sequences: 3 }"])
@in_event_loop
async def test_sequences_keep_their_state_and_order_beyond_the_slots(tmp_path, add, strategy):
    add("total", TOTAL, TOTAL_CONFIG.format(10**8, strategy))
    core = await started(tmp_path)
    steps = [(name, n) for n in range(5) for name in (1, 2, "three", 4, 5, 6, 7)]
    calls = (
        call(core, "total", [[n]], sequence_id=name, sequence_start=n == 0, sequence_end=n == 4) for name, n in steps
    )
    assert await asyncio.gather(*calls) == [[[n * (n + 1) / 2]] for _, n in steps]
    for fields, words in (({}, "sequence_id"), ({"sequence_id": 1}, "START")):
        with pytest.raises(ServeError, match=words):
            await call(core, "total", [[1]], **fields)
    await core.stop()


@in_event_loop
async def test_a_sequence_outlives_a_reload_but_not_its_idle_time(tmp_path, add):
    add("total", TOTAL, TOTAL_CONFIG.format(10**8, ""))
    core = await started(tmp_path)
    await call(core, "total", [[5]], sequence_id=1, sequence_start=True)
    add("total", config=TOTAL_CONFIG.format(1000, ""))
    await core.control.load("total")
    assert await call(core, "total", [[1]], sequence_id=1, sequence_end=True) == [[6]]
    await call(core, "total", [[5]], sequence_id=2, sequence_start=True)
    await asyncio.sleep(0.05)
    with pytest.raises(ServeError, match="expired"):
        await call(core, "total", [[1]], sequence_id=2)
    await core.stop()


def ensemble(*steps):
    tensor = '[{{ name: "{}" data_type: TYPE_FP32 dims: [-1, -1] }}]'.format
    step = (
        'step {{ model_name: "{}" input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'.format
    )
    lines = "\n".join(step(*each) for each in steps)
    return f'platform: "ensemble" input {tensor("x")} output {tensor("y")} ensemble_scheduling {{\n{lines} }}'


@in_event_loop
async def test_an_ensemble_loads_its_steps_and_runs_them_in_any_written_order(tmp_path, add):
    add("double", SCALE.format(2))
    add("inner", config=ensemble(("double", "middle", "y"), ("double", "x", "middle")))
    add("outer", config=ensemble(("inner", "x", "middle"), ("double", "middle", "y")))
    add("gap", config=ensemble(("double", "nowhere", "y")))
    add("loop", config=ensemble(("loop", "x", "y")))
    core = await started(tmp_path, load=["outer"])
    assert await asyncio.gather(*(call(core, "outer", [[n]]) for n in range(20))) == [[[8 * n]] for n in range(20)]
    for name, words in (("gap", "pbtxt:2: .*'nowhere'"), ("loop", "contain each other")):
        with pytest.raises(ServeError, match=words):
            await core.control.load(name)
    await core.control.unload("double")
    assert not core.catalog.is_model_ready("outer")
    await core.stop()


@in_event_loop
async def test_reloads_under_traffic_drop_nothing_and_a_failed_one_changes_nothing(tmp_path, add):
    add("model", SCALE.format(2))
    core, seen, is_over = await started(tmp_path), set(), False

    async def client():
        while not is_over:
            seen.add((await call(core, "model", [[1]]))[0][0])

    clients = asyncio.gather(*(client() for _ in range(8)))
    add("model", SCALE.format(3), version=2)
    await core.control.load("model")
    (tmp_path / "model/3").mkdir()
    (tmp_path / "model/3/model.onnx").write_text("not a model")
    with pytest.raises(ServeError, match="not an ONNX model"):
        await core.control.load("model")
    while 3 not in seen:
        await asyncio.sleep(0.005)
    last = asyncio.ensure_future(call(core, "model", [[2]]))
    await asyncio.sleep(0)
    is_over = True
    await core.stop()
    await clients
    assert (seen, await last) == ({2, 3}, [[6]])


@in_event_loop
async def test_a_model_can_be_uploaded_but_only_into_its_own_folder(tmp_path):
    core, contents = await started(tmp_path), parse(SCALE.format(4)).SerializeToString()
    await core.control.load("sent", json.dumps({"backend": "onnxruntime"}), {"1/model.onnx": contents})
    assert await call(core, "sent", [[1]]) == [[4]]
    with pytest.raises(ServeError, match="outside"):
        await core.control.load("sent", "{}", {"../model.onnx": contents})
    await core.stop()


@in_event_loop
async def test_control_is_off_by_default_and_polling_follows_the_folder(tmp_path, add):
    core = await started(tmp_path, control="poll", poll_seconds=0.02)
    with pytest.raises(ServeError, match="model-control-mode=explicit"):
        await core.control.load("model")
    add("model", SCALE.format(2))
    while not core.catalog.is_model_ready("model"):
        await asyncio.sleep(0.02)
    (tmp_path / "model").rename(tmp_path / ".hidden")
    while core.catalog.is_model_ready("model"):
        await asyncio.sleep(0.02)
    await core.stop()
