"""What passes between an ensemble's steps, which of them run, and what a load renews."""

import json
import os

import numpy as np
import pytest

from netkiln.serve.messages import Request, ServeError
from tests.serve.python_models import infer, write
from tests.serve.test_configuration import VECTOR, port
from tests.serve.test_core import SCALE, call, in_event_loop, started

BATCHED = "max_batch_size: 8 "
PORTS = port("input", "x", [3]) + port("output", "y", [3])
PLAIN = "g (float[3] x) => (float[3] y) { y = Neg(x) }"


def ensemble(head, *steps):
    step = 'step {{ model_name: "{}" input_map {{ key: "x" value: "{}" }} output_map {{ key: "y" value: "{}" }} }}'
    return f'platform: "ensemble" {head} ensemble_scheduling {{ {" ".join(step.format(*each) for each in steps)} }}'


@pytest.mark.parametrize("order", [("batched", "plain"), ("plain", "batched")])
@in_event_loop
async def test_a_batch_axis_of_one_comes_and_goes_between_steps(tmp_path, add, order):
    add("batched", SCALE.format(2), BATCHED + PORTS)
    add("plain", PLAIN, PORTS)
    add("whole", SCALE.format(3), port("input", "x", [-1, 3]) + port("output", "y", [-1, 3]))
    steps = (order[0], "x", "middle"), (order[1], "middle", "y")
    add("rows", config=ensemble(BATCHED + PORTS, *steps))
    add("row", config=ensemble(PORTS, *steps))
    add("many", config=ensemble(BATCHED + PORTS, ("whole", "x", "middle"), ("batched", "middle", "y")))
    core = await started(tmp_path)
    assert await call(core, "rows", [[1, 2, 3]]) == [[-2, -4, -6]]
    assert await call(core, "row", [1, 2, 3]) == [-2, -4, -6]
    assert await call(core, "many", [[1, 2, 3]] * 2) == [[6, 12, 18]] * 2
    with pytest.raises(ServeError, match=r"model 'plain' has shape \[2, 3\]"):
        await call(core, "rows", [[1, 2, 3]] * 2)
    await core.stop()


@in_event_loop
async def test_an_ensemble_may_be_written_for_a_completed_steps_own_shapes(tmp_path, add):
    add(
        "sums",
        "g (float[b, 3] x) => (float[b] y) { a = Constant<value_ints = [1]>() y = ReduceSum<keepdims = 0>(x, a) }",
    )
    add("vector", VECTOR, port("input", "x", [-1]) + port("output", "y", [-1]))
    head = port("input", "x", [-1, 3]) + port("output", "y", [-1])
    add("both", config=ensemble(head, ("sums", "x", "middle"), ("vector", "middle", "y")))
    core = await started(tmp_path)
    assert [await call(core, "both", [[1, 2, 3]] * n) for n in (1, 2)] == [[12], [12, 12]]
    await core.stop()


@in_event_loop
async def test_a_step_may_change_the_batch_size_and_give_less_than_its_dims(tmp_path, add):
    answer = "def execute(self, rs): x = rs[0].inputs()[0].as_numpy(); return [pb_utils.InferenceResponse([{}])]"
    write(tmp_path, "crops", answer.format("pb_utils.Tensor('y', x * np.float32([[1], [2]]))"), BATCHED + PORTS)
    write(tmp_path, "sums", answer.format("pb_utils.Tensor('y', x.sum(1))"), BATCHED + PORTS)
    add("both", config=ensemble(BATCHED + PORTS, ("crops", "x", "middle"), ("sums", "middle", "y")))
    core = await started(tmp_path)
    assert await call(core, "both", [[1, 2, 3]]) == [6, 12]
    await core.stop()


@in_event_loop
async def test_a_tensor_that_is_left_out_is_absent_further_on(tmp_path, add):
    answer = "def execute(self, requests): return [pb_utils.InferenceResponse({})]"
    write(tmp_path, "nothing", answer.format(""), PORTS)
    count = "[pb_utils.Tensor('y', np.full(3, len(requests[0].inputs()), np.float32))]"
    write(tmp_path, "lenient", answer.format(count), PORTS.replace("dims", "optional: true dims", 1))
    add("plain", PLAIN, PORTS)
    add("partial", config=ensemble(PORTS + port("output", "z", [3]), ("plain", "x", "y"), ("nothing", "x", "z")))
    for last in "lenient", "plain":
        add(f"to_{last}", config=ensemble(PORTS, ("nothing", "x", "middle"), (last, "middle", "y")))
    core = await started(tmp_path)
    assert list((await infer(core, Request("partial", inputs={"x": np.ones(3, np.float32)}))).outputs) == ["y"]
    assert await call(core, "to_lenient", [1, 2, 3]) == [0, 0, 0]
    with pytest.raises(ServeError, match="input 'x' for model 'plain' is missing"):
        await call(core, "to_plain", [1, 2, 3])
    await core.stop()


@in_event_loop
async def test_only_the_steps_that_a_requested_output_needs_run(tmp_path, add):
    names = "shared", "wanted", "before_other", "other", "aside"
    for name in names:
        add(name, PLAIN, PORTS)
    tensors = ("x", "a"), ("a", "y"), ("a", "b"), ("b", "z"), ("x", "unused")
    steps = [(name, *pair) for name, pair in zip(names, tensors, strict=True)]
    add("both", config=ensemble(PORTS + port("output", "z", [3]), *steps))
    core = await started(tmp_path)
    assert await call(core, "both", [1, 2, 3], outputs=("y",)) == [1, 2, 3]
    assert [core.catalog.find(name).statistics.execution_count for name in names] == [1, 1, 0, 0, 1]
    await core.stop()


@in_event_loop
async def test_a_load_renews_what_has_changed_and_nothing_else(tmp_path, add):
    add("first", SCALE.format(2))
    add("second", SCALE.format(3))
    head = port("input", "x", [-1, -1]) + port("output", "y", [-1, -1])
    add("inner", config=ensemble(head, ("first", "x", "middle"), ("second", "middle", "y")))
    add("outer", config=ensemble(head, ("inner", "x", "y")))
    core = await started(tmp_path, load=["second", "outer"])
    await core.control.load("second", json.dumps({"max_batch_size": 7}))
    await core.control.load("outer")
    before = core.catalog.models()
    await core.control.load("outer")
    assert core.catalog.models() == before
    add("first", SCALE.format(4))
    await core.control.load("outer")
    assert await call(core, "outer", [[1]]) == [[12]]
    assert [each.name for each in core.catalog.models() if each in before] == ["second"]
    assert core.catalog.find("second").config.max_batch_size == 7
    await core.control.unload("outer", dependents=True)
    assert list(core.catalog.serving) == ["second"]  # which was asked for by name
    await core.stop()


@in_event_loop
async def test_a_version_is_reloaded_only_for_a_change_that_it_can_see(tmp_path, add):
    add("m", config="version_policy { all {} }")
    add(".store", SCALE.format(2))
    (tmp_path / "m/1").rmdir()
    (tmp_path / "m/1").symlink_to(tmp_path / ".store/1")
    (tmp_path / ".store/1/loop").symlink_to(tmp_path / ".store/1")
    core = await started(tmp_path)
    first = core.catalog.find("m")
    add("m", SCALE.format(3), "version_policy { latest { num_versions: 2 } }  # a comment", version=2)
    await core.control.load("m")
    assert core.catalog.find("m", "1") is first
    assert (await call(core, "m", [[1]], version="1"), await call(core, "m", [[1]])) == ([[2]], [[3]])
    file = tmp_path / ".store/1/model.onnx"
    old = file.stat()
    add(".store", SCALE.format(4))
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))  # as `cp -p` leaves it
    await core.control.load("m")
    assert await call(core, "m", [[1]], version="1") == [[4]]
    await core.stop()
