"""Python models: loading, what they are given, and what comes of what they return."""

import asyncio
import json

import numpy as np
import pytest

from netkiln.serve.config import as_json
from netkiln.serve.messages import Request, ServeError, dtype_of
from netkiln.serve.metrics import Metrics
from tests.serve.python_models import (
    CONFIG,
    DECOUPLED,
    in_event_loop,
    infer,
    request_for,
    run,
    serving,
    submit,
    until,
    write,
)

DATATYPES = ["BOOL", "UINT8", "UINT64", "INT16", "INT64", "FP16", "BF16", "FP32", "FP64"]


@in_event_loop
async def test_what_a_model_is_given(tmp_path, capfd):
    folder = write(tmp_path, "m", "def finalize(self): print('goodbye')")
    (folder / "neighbour.py").write_text("VALUE = 7")
    async with serving(tmp_path) as core:
        arguments = json.loads(await run(core, "m", "json.dumps(self.args)"))
        assert json.loads(arguments.pop("model_config")) == as_json(core.catalog.find("m").config)
        assert arguments == {
            "model_instance_kind": "CPU",
            "model_instance_name": "m_0",
            "model_instance_device_id": "0",
            "model_repository": str(tmp_path / "m"),
            "model_version": "1",
            "model_name": "m",
        }
        assert await run(core, "m", "pb_utils.get_model_dir()") == str(folder)
        both_ways = "import neighbour\nfrom . import neighbour as again\nneighbour.VALUE + again.VALUE"
        assert await run(core, "m", both_ways) == "14"
        code = "f'{request.request_id()} {request.parameters()} {request.requested_output_names()}'"
        assert await run(core, "m", code, id="r", parameters={"a": True}) == """r {"a":true} {'y'}"""
        response = await infer(core, request_for("m", "[pb_utils.InferenceResponse([text(1)], parameters={'k': 2})]"))
        assert response.parameters == {"k": 2}
        heavy = "str({'onnx', 'ml_dtypes', 'llvmlite', 'grpc', 'google.protobuf'} & set(sys.modules))"
        assert await run(core, "m", heavy) == "set()"
        assert await run(core, "m", "os.kill(os.getpid(), signal.SIGINT)\npb_utils.Logger.log_warn('hm')\n1") == "1"
    output = capfd.readouterr()
    assert "goodbye" in output.out
    assert "[m] warning: hm" in output.err
    assert not list(tmp_path.rglob("__pycache__"))


@in_event_loop
async def test_every_datatype_and_size_comes_back(tmp_path):
    arrays = {name: np.arange(6).reshape(2, 3).T.astype(dtype_of(name)) for name in DATATYPES}
    arrays["STRING"] = np.array([[b"", b"\xff\0"]], dtype=object)
    config = "".join(
        f'{role} {{ name: "{role}{name}" data_type: TYPE_{name} dims: [-1, -1] {extra} }}'
        for name in arrays
        for role, extra in [("input", "optional: true"), ("output", "")]
    )
    echo = """
    def execute(self, requests):
        for tensor in requests[0].inputs():
            tensor.as_numpy()[...] = tensor.as_numpy()  # inputs are writable
        tensors = [pb_utils.Tensor(t.name().replace("input", "output"), t.as_numpy()) for t in requests[0].inputs()]
        return [pb_utils.InferenceResponse(tensors)]
    """
    write(tmp_path, "echo", echo, config)
    large = np.arange(3_000_000, dtype=np.float32).reshape(1000, -1)
    async with serving(tmp_path) as core:
        for sent in arrays, {name: array[:0] for name, array in arrays.items()}, {"FP32": large}:
            response = await infer(core, Request("echo", inputs={f"input{name}": sent[name] for name in sent}))
            for name, array in sent.items():
                np.testing.assert_array_equal(response.outputs[f"output{name}"], array, strict=True)


@in_event_loop
async def test_a_mistake_fails_only_its_own_request(tmp_path):
    write(tmp_path, "m")
    cases = {
        "1 / 0": "INTERNAL: model 'm' failed: ZeroDivisionError: division by zero (<string>, line 1",
        "None": "gave NoneType in place of an InferenceResponse",
        "reply(1)": "must return a list of InferenceResponse, not InferenceResponse",
        "[]": "returned 0 responses to 1 requests",
        "[reply(1), reply(2)]": "returned 2 responses to 1 requests",
        "[text(1)]": "gave Tensor in place of an InferenceResponse",
        "[pb_utils.InferenceResponse([np.ones(1)])]": "ndarray in place of a Tensor",
        "[pb_utils.InferenceResponse([text('first'), text(2)])]": "first",
        "E = pb_utils.TritonError\n[pb_utils.InferenceResponse(error=E('no', E.NOT_FOUND))]": "NOT_FOUND: no",
        "raise asyncio.CancelledError\n1": "CancelledError",
        "request.get_response_sender()\nNone": "dropped the request without a final response",
        "request.get_response_sender().send(reply('sent'), FINAL)": "sent",
        "'fine'": "fine",
    }
    async with serving(tmp_path) as core:
        answers = await asyncio.gather(*(run(core, "m", code) for code in cases))
    for answer, words in zip(answers, cases.values(), strict=True):
        assert words in answer


@pytest.mark.parametrize("caller", ["m", "direct"])
@in_event_loop
async def test_a_contradicting_output_passes_with_one_warning_and_an_unasked_one_is_dropped(tmp_path, caplog, caller):
    write(tmp_path, "m")
    if caller == "direct":
        write(tmp_path, caller, "def execute(self, requests): return [to('m', run(self, requests[0])).exec()]")
    async with serving(tmp_path) as core:
        for size in (2, 3):
            code = f"[pb_utils.InferenceResponse([pb_utils.Tensor(name, np.ones(({size}, 2))) for name in 'zy'])]"
            outputs = (await infer(core, request_for(caller, code if caller == "m" else repr(code)))).outputs
            assert list(outputs) == ["y"]
            np.testing.assert_array_equal(outputs["y"], np.ones((size, 2)), strict=True)
        await until(lambda: "of model 'm'" in caplog.text)
    assert [line for line in caplog.messages if "'m'" in line] == [
        "output 'y' of model 'm' has datatype FP64, but its configuration says BYTES; it is sent all the same"
    ]


@in_event_loop
async def test_a_model_that_cannot_load_says_why(tmp_path):
    write(tmp_path, "syntax", source="def (")
    write(tmp_path, "classless", source="")
    write(tmp_path, "raises", "def initialize(self, args): raise KeyError('weights')")
    write(tmp_path, "exits", "def initialize(self, args): os._exit(3)")
    write(tmp_path, "forgets", "def auto_complete_config(config): pass")
    write(tmp_path, "fine")
    async with serving(tmp_path) as core:
        reasons = {"syntax": "SyntaxError", "classless": "no class TritonPythonModel", "raises": "KeyError: 'weights'"}
        reasons |= {"exits": "exited with status 3", "forgets": "must return the ModelConfig"}
        assert core.failures.keys() == reasons.keys()
        for name, words in reasons.items():
            assert words in core.failures[name]
        write(tmp_path, "fine", source="def (")
        with pytest.raises(ServeError, match="SyntaxError"):
            await core.control.load("fine")
        assert await run(core, "fine", "1") == "1"


@in_event_loop
async def test_a_model_completes_its_configuration_and_gets_whole_batches(tmp_path):
    methods = """
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(3)
        config.set_dynamic_batching()
        config.add_input({"name": "x", "data_type": "TYPE_INT64", "dims": [1]})
        config.add_output({"name": "y", "data_type": "TYPE_INT64", "dims": [1]})
        return config

    async def execute(self, requests):
        await asyncio.sleep(0)
        tensors = [pb_utils.Tensor("y", each.inputs()[0].as_numpy() * len(requests)) for each in requests]
        return [pb_utils.InferenceResponse([tensor]) for tensor in tensors]
    """
    write(tmp_path, "m", methods, 'input { name: "x" } dynamic_batching { max_queue_delay_microseconds: 100000000 }')
    async with serving(tmp_path) as core:
        responses = await asyncio.gather(*(infer(core, Request("m", inputs={"x": np.array([[x]])})) for x in (1, 2, 3)))
    assert [response.outputs["y"].item() for response in responses] == [3, 6, 9]


@in_event_loop
async def test_instances_run_at_the_same_time(tmp_path):
    write(tmp_path, "m", config=CONFIG + "instance_group { count: 2 }")
    async with serving(tmp_path) as core:
        meet = "mark('{}')\nwait_for('{}')\nself.args['model_instance_name']"
        names = await asyncio.gather(run(core, "m", meet.format("a", "b")), run(core, "m", meet.format("b", "a")))
    assert sorted(names) == ["m_0_0", "m_0_1"]


@in_event_loop
async def test_a_passive_instance_loads_and_gets_no_requests(tmp_path):
    marks = "def initialize(self, args): self.args = args; mark(args['model_instance_name'])"
    write(tmp_path, "m", marks, CONFIG + 'instance_group [{ name: "idle" passive: true }, { name: "busy" }]')
    write(tmp_path, "none", config=CONFIG + "instance_group { passive: true }")
    async with serving(tmp_path) as core:
        names = await asyncio.gather(*(run(core, "m", "self.args['model_instance_name']") for _ in range(3)))
        assert core.is_ready
        with pytest.raises(ServeError, match="only passive instances"):
            await run(core, "none", "1")
    assert set(names) == {"busy_0"}
    assert (tmp_path / "idle_0").exists()


@in_event_loop
async def test_a_cancelled_request_is_skipped_or_can_notice(tmp_path):
    write(tmp_path, "m")
    async with serving(tmp_path) as core:
        running = request_for("m", "mark('started')\nwhile not request.is_cancelled(): time.sleep(0.002)\n'noticed'")
        lined_up = request_for("m", "self.seen.append(1)")
        answers = asyncio.gather(submit(core, running), submit(core, lined_up))
        await until((tmp_path / "started").exists)
        lined_up.cancel()
        running.cancel()
        assert await answers == [["noticed"], ["CANCELLED: the request was cancelled"]]
        assert await run(core, "m", "str((self.seen, request.is_cancelled()))") == "([], False)"


@in_event_loop
async def test_decoupled_responses(tmp_path):
    write(tmp_path, "m", config=DECOUPLED)
    async with serving(tmp_path) as core:

        def stream(code):
            return submit(core, request_for("m", f"send = request.get_response_sender().send\n{code}"))

        later = "lambda: (wait_for('go'), send(reply(1)), send(reply(2), FINAL))"
        from_thread = stream(f"threading.Thread(target={later}).start()")
        assert await stream("send(reply(1))\nsend(flags=FINAL)") == ["1", None]
        assert await stream("send(flags=FINAL)\nsend(reply(1))") == [None]
        first, last = await stream("send(reply(1))\n1 / 0")
        assert first == "1"
        assert "ZeroDivisionError" in last
        assert "must use the response senders" in (await stream("'returned'"))[0]
        (tmp_path / "go").touch()
        assert await from_thread == ["1", "2"]


@in_event_loop
async def test_decoupled_coroutines_overlap(tmp_path):
    methods = """
    async def execute(self, requests):
        self.seen.append(1)
        while len(self.seen) < 2:
            await asyncio.sleep(0.002)
        requests[0].get_response_sender().send(reply(run(self, requests[0])), FINAL)
    """
    write(tmp_path, "m", methods, DECOUPLED)
    async with serving(tmp_path) as core:
        good, bad = await asyncio.gather(run(core, "m", "1"), run(core, "m", "1 / 0"))
    assert good == "1"
    assert "ZeroDivisionError" in bad


@in_event_loop
async def test_custom_metrics_are_shared_and_published(tmp_path):
    write(tmp_path, "a")
    write(tmp_path, "b")
    count = "m = pb_utils.MetricFamily('words', 'Words', pb_utils.MetricFamily.COUNTER).Metric({'language': 'en'})"
    observe = "m = pb_utils.MetricFamily('size', 'Size', pb_utils.MetricFamily.HISTOGRAM).Metric(buckets=[1, 5])"
    async with serving(tmp_path) as core:
        assert await run(core, "a", f"{count}\nm.increment(2)\nstr(m.value())") == "2.0"
        assert await run(core, "b", f"{observe}\nm.observe(3)\n{count}\nm.increment(3)\nstr(m.value())") == "5.0"
        assert "already a counter" in await run(core, "a", count.replace("COUNTER", "GAUGE").removeprefix("m = "))
        metrics = {metric.name: metric.samples for metric in Metrics(core).collect()}
    assert [(sample.labels, sample.value) for sample in metrics["words"]] == [({"language": "en"}, 5)]
    assert [sample.value for sample in metrics["size"]] == [0, 1, 1, 1, 3]
