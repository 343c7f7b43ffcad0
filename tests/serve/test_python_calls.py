"""Python models that call other models, through the server and directly."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

from netkiln.serve.messages import Request
from tests.serve.python_models import CONFIG, DECOUPLED, in_event_loop, infer, run, serving, until, write


@pytest.fixture
def pair(tmp_path):
    write(tmp_path, "a")
    write(tmp_path, "b")
    return tmp_path


@pytest.mark.parametrize("is_direct", [True, False])
@in_event_loop
async def test_either_way_gives_the_same_answers_and_statistics(pair, is_direct):
    write(pair, "b", config=CONFIG + ("" if is_direct else "instance_group { count: 2 }"))
    cases = {
        "call('b', 'request.request_id() + request.parameters()', request_id='r', parameters={'k': 1})": 'r{"k":1}',
        """len(call('b', '" " * 3_000_000 #' + ' ' * 3_000_000))""": "3000000",
        "call('b', '1 / 0')": "INTERNAL: model 'b' failed: ZeroDivisionError",
        "call(b'b', 'request.request_id()', request_id=np.bytes_(b'q'), model_version=np.array([1]))": "q",
        "read(pb_utils.InferenceRequest(model_name='b', inputs=[text(1)]).exec())": "INVALID_ARG: model 'b' has no",
        "call('b', 'threading.Timer(0.01, request.get_response_sender().send, [reply(5), FINAL]).start()')": "5",
        "call('b', '1', model_version=np.int64(2))": "NOT_FOUND",
        "call('nowhere', '1')": "NOT_FOUND",
    }
    async with serving(pair) as core:
        for code, start in cases.items():
            assert (await run(core, "a", code)).startswith(start)
        seen_by_the_core = core.catalog.find("b").statistics.success.count
        statistics = core.catalog.find("b").statistics.current()
    assert seen_by_the_core == (0 if is_direct else 4)
    assert (statistics.success.count, statistics.inference_count, statistics.execution_count) == (4, 4, 5)
    assert statistics.failures == {"BACKEND": 1, "OTHER": 1}


@in_event_loop
async def test_calls_from_threads_and_coroutines_get_their_own_replies(pair):
    write(pair, "stream", config=DECOUPLED)
    threads = """from concurrent.futures import ThreadPoolExecutor
' '.join(ThreadPoolExecutor(8).map(lambda n: call('b', str(n)), range(200)))"""
    coroutines = """async def both():
    replies = await asyncio.gather(*(to('b', str(n)).async_exec() for n in range(200)))
    stream = await to('stream', 'request.get_response_sender().send(reply(200), FINAL)').async_exec(decoupled=True)
    return [reply(' '.join(map(read, [*replies, *stream])))]
both()"""
    async with serving(pair) as core:
        assert (await run(core, "a", threads)).split() == [str(n) for n in range(200)]
        assert (await run(core, "a", coroutines)).split() == [str(n) for n in range(201)]


@in_event_loop
async def test_a_stream_can_be_read_and_abandoned(pair):
    write(pair, "b", config=DECOUPLED)
    sender = "s = request.get_response_sender()\ns.send(reply(1))\n"
    finite = sender + "s.send(reply(2))\ns.send(flags=FINAL)"
    endless = sender + "while not s.is_cancelled(): time.sleep(0.002)\ns.send(flags=FINAL)"
    async with serving(pair) as core:
        assert (
            await run(core, "a", f"str([*map(read, to('b', {finite!r}).exec(decoupled=True))])") == "['1', '2', None]"
        )
        twice = f"stream = to('b', {finite!r}).exec(decoupled=True)\nstr([*map(read, stream), *map(read, stream)])"
        assert await run(core, "a", twice) == str(["1", "2", None] * 2)
        assert await run(core, "a", f"read(next(to('b', {endless!r}).exec(decoupled=True)))") == "1"
        await until(lambda: not core.catalog.find("b").is_busy)
        assert "call it with decoupled=True" in await run(core, "a", "call('b', '1')")


@in_event_loop
async def test_a_call_times_out_in_the_queue(pair):
    policy = "default_queue_policy { allow_timeout_override: true default_timeout_microseconds: 600000000 }"
    write(pair, "b", config=CONFIG + f"dynamic_batching {{ {policy} }}")
    async with serving(pair) as core:
        busy = asyncio.create_task(run(core, "b", "mark('busy')\nwait_for('go')\n1"))
        assert "timeout expired" in await run(core, "a", "wait_for('busy')\ncall('b', '1', timeout=1000)")
        (pair / "go").touch()
        await busy


@in_event_loop
async def test_a_cycle_is_an_error(pair):
    async with serving(pair) as core:
        assert "cycle: a -> b -> a" in await run(core, "a", """call('b', "call('a', '1')")""")
        assert "cycle: a -> a" in await run(core, "a", "call('a', '1')")
        assert await run(core, "a", "call('b', '1')") == "1"


@in_event_loop
async def test_a_model_may_call_itself_while_it_has_an_instance_to_spare(tmp_path):
    write(tmp_path, "a", config=CONFIG + "instance_group [{ count: 2 }, { passive: true }]")
    async with serving(tmp_path) as core:
        assert await run(core, "a", """call('a', 'self.args["model_instance_name"]')""") == "a_0_1"
        assert "cycle: a -> a -> a" in await run(core, "a", """call('a', "call('a', '1')")""")
        meet = "mark('{}')\nwait_for('{}')\ncall('a', '1')"
        answers = await asyncio.gather(run(core, "a", meet.format("x", "y")), run(core, "a", meet.format("y", "x")))
    answered, refused = sorted(answers)
    assert answered == "1"
    assert refused.startswith("UNAVAILABLE: models call each other in a cycle")


@in_event_loop
async def test_crossed_calls_do_not_deadlock(pair):
    async with serving(pair) as core:
        await run(core, "a", "call('b', '1')")  # so that the next starts as a direct call
        answers = await asyncio.gather(
            run(core, "a", "wait_for('b is busy')\nmark('calling')\ncall('b', '1')"),
            run(core, "b", "mark('b is busy')\nwait_for('calling')\ntime.sleep(0.05)\ncall('a', '1')"),
        )
    answered, refused = sorted(answers)
    assert answered == "1"
    assert "cycle" in refused


@in_event_loop
async def test_a_direct_call_fails_only_if_it_was_running_when_the_callee_died(pair):
    async with serving(pair) as core:
        assert "did not answer" in await run(core, "a", "call('b', 'os._exit(1)')")
        await until(lambda: core.catalog.find("b").statistics.fail.count == 1 and core.is_ready)
        assert await run(core, "a", "call('b', '1')") == "1"
        write(pair, "a", "is_new = True")
        await core.control.load("a")  # which asks for a socket at once
        assert await run(core, "a", "call('b', '1')") == "1"
        await run(core, "b", "os._exit(1)")
        await until(lambda: core.is_ready)
        assert await run(core, "a", "call('b', '2')") == "2"


@in_event_loop
async def test_a_reload_finishes_a_direct_call_and_takes_the_next(pair):
    async with serving(pair) as core:
        old = await run(core, "a", "call('b', 'os.getpid()')")
        slow = "mark('busy')\nwait_for('go')\nos.getpid()"
        calls = asyncio.gather(run(core, "a", f"call('b', {slow!r})"), run(core, "a", "call('b', 'os.getpid()')"))
        await until((pair / "busy").exists)
        write(pair, "b", "is_new = True")
        await core.control.load("b")
        (pair / "go").touch()
        new = await run(core, "b", "os.getpid()")
        assert await calls == [old, new] != [old, old]


@in_event_loop
async def test_a_model_loads_calls_and_unloads_another(pair):
    write(pair, "a", "def initialize(self, args): pb_utils.load_model('b'); self.first = call('b', '1')")
    async with serving(pair, load=["a"]) as core:
        assert await run(core, "a", "self.first + str(pb_utils.is_model_ready('b'))") == "1True"
        unloaded = "pb_utils.unload_model('b')\ncall('b', '1')[:9] + str(pb_utils.is_model_ready('b'))"
        assert await run(core, "a", unloaded) == "NOT_FOUNDFalse"
        files = "{'file:1/model.py': open(path('b/1/model.py'), 'rb').read()}"
        upload = f"pb_utils.load_model(b'sent', b'{{}}', {files})\nstr(pb_utils.is_model_ready(b'sent', b'1'))"
        assert await run(core, "a", upload) == "True"
        assert "TritonModelException: failed to load 'c'" in await run(core, "a", "pb_utils.load_model('c')")


@in_event_loop
async def test_the_example():
    first, second = np.random.default_rng(0).random((2, 16), np.float32)
    async with serving(Path(__file__).parents[2] / "examples/bls/models") as core:
        response = await infer(core, Request("bls_fp32", inputs={"INPUT0": first, "INPUT1": second}))
        assert [model.statistics.current().success.count for model in core.catalog.models()] == [1, 1, 1]
    np.testing.assert_array_equal(response.outputs["OUTPUT0"], first + second)
    np.testing.assert_array_equal(response.outputs["OUTPUT1"], first - second)


ASIDE = """sender = request.get_response_sender()
def work():
    sender.send(reply(read(next(to({model!r}, {code!r}).exec(decoupled=True)))), FINAL)
thread = threading.Thread(target=work)
thread.start()
{then}"""
SEVEN = "request.get_response_sender().send(reply(7), FINAL)"


@in_event_loop
async def test_a_decoupled_model_may_call_itself_from_a_thread(pair):
    write(pair, "a", config=DECOUPLED)
    inner = ASIDE.format(model="a", code=SEVEN, then="None")
    through_b = f"read(next(to('a', {SEVEN!r}).exec(decoupled=True)))"
    async with serving(pair) as core:
        assert await run(core, "a", ASIDE.format(model="a", code=inner, then="None")) == "7"
        assert await run(core, "a", ASIDE.format(model="b", code=through_b, then="None")) == "7"
        assert "cycle: a -> a" in await run(core, "a", SEVEN.replace("7", through_b))


@in_event_loop
async def test_a_decoupled_coroutine_may_await_its_own_model(tmp_path):
    execute = """
    async def execute(self, requests):
        if awaitable := run(self, requests[0]):
            requests[0].get_response_sender().send(reply(read(next(await awaitable))), FINAL)
    """
    write(tmp_path, "a", execute, config=DECOUPLED)
    async with serving(tmp_path) as core:
        assert await run(core, "a", f"to('a', {SEVEN!r}).async_exec(decoupled=True)") == "7"
        blocking = SEVEN.replace("7", f"read(next(to('a', {SEVEN!r}).exec(decoupled=True)))")
        assert "cycle: a -> a" in await run(core, "a", blocking)


@in_event_loop
async def test_a_cycle_through_a_thread_is_an_error_once_it_is_stuck(pair, monkeypatch):
    monkeypatch.setattr("netkiln.serve.waits.STALL_SECONDS", 0.02)
    write(pair, "a", config=DECOUPLED)
    back_to_b = ASIDE.format(model="b", code="1", then="None")
    async with serving(pair) as core:
        assert "cycle: a -> a" in await run(core, "a", ASIDE.format(model="a", code=SEVEN, then="thread.join()"))
        assert "cycle: a -> b" in await run(core, "b", f"read(next(to('a', {back_to_b!r}).exec(decoupled=True)))")
        assert await run(core, "a", ASIDE.format(model="b", code="time.sleep(0.1) or 1", then="thread.join()")) == "1"
        await until(lambda: not core._waits._callees and not core._waits._alarms)


@in_event_loop
async def test_an_errors_message_may_be_bytes_that_are_not_text(pair):
    async with serving(pair) as core:
        code = r"[pb_utils.InferenceResponse(error=pb_utils.TritonError(b'bad \xff', pb_utils.TritonError.NOT_FOUND))]"
        assert await run(core, "a", code) == r"NOT_FOUND: bad \xff"
