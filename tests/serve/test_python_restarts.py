"""Python models whose processes end, in good order or not."""

import asyncio
import gc
import os
import select
import signal
import subprocess
import sys

from netkiln.serve.python.process import ModelProcess
from tests.serve.python_models import (
    DECOUPLED,
    in_event_loop,
    is_alive,
    request_for,
    run,
    serving,
    submit,
    until,
    write,
)


@in_event_loop
async def test_only_the_request_that_was_running_fails(tmp_path):
    folder = write(tmp_path, "m")
    async with serving(tmp_path) as core:
        (folder / "model.py").write_text("a restart does not read this")
        before, fatal, *behind = (
            submit(core, request_for("m", code)) for code in ["'before'", "os._exit(7)", *map(str, range(40))]
        )
        assert await before == ["before"]
        assert await fatal == ["INTERNAL: model 'm' did not answer: its process exited with status 7"]
        assert not core.catalog.is_model_ready("m")
        assert not core.is_ready
        assert await asyncio.gather(*behind) == [[str(number)] for number in range(40)]
        assert core.is_ready


@in_event_loop
async def test_restarts_leave_nothing_behind(tmp_path):
    write(tmp_path, "m")

    def in_use():
        gc.collect()
        return len(os.listdir("/dev/fd")), sum(type(each) is ModelProcess for each in gc.get_objects())

    async with serving(tmp_path) as core:
        await run(core, "m", "1")
        before = in_use()
        # The child keeps the sockets open, so there is no hang-up to go by.
        for code in "sys.exit(2)", "os.fork() or time.sleep(1000)\nos.kill(os.getpid(), 9)":
            assert "did not answer" in await run(core, "m", code)
            await until(lambda: core.is_ready)
        await until(lambda: all(now <= then for now, then in zip(in_use(), before, strict=True)))
        pid = await run(core, "m", "os.getpid()")
    assert not is_alive(pid)


@in_event_loop
async def test_nothing_waits_for_a_model_that_cannot_restart(tmp_path):
    write(tmp_path, "m", "def initialize(self, args): assert not os.path.exists(path('broken'))")
    async with serving(tmp_path) as core:
        _, *behind = await asyncio.gather(*(run(core, "m", "mark('broken')\nos._exit(1)") for _ in range(40)))
        assert all(text.startswith("UNAVAILABLE: model 'm' could not be restarted") for text in behind)
        assert not core.is_ready
        (tmp_path / "broken").unlink()
        await until(lambda: core.is_ready)
        assert await run(core, "m", "1") == "1"


@in_event_loop
async def test_an_open_stream_fails_with_its_process(tmp_path):
    write(tmp_path, "m", config=DECOUPLED)
    async with serving(tmp_path) as core:
        stream = submit(
            core, request_for("m", "self.sender = request.get_response_sender()\nself.sender.send(reply(1))")
        )
        await run(core, "m", "os.kill(os.getpid(), 9)")
        assert await stream == ["1", "INTERNAL: model 'm' did not answer: its process died of signal 9"]


@in_event_loop
async def test_a_stuck_model_does_not_hold_up_the_stop(tmp_path):
    write(tmp_path, "m")
    async with serving(tmp_path, exit_timeout_seconds=0.05) as core:
        pid = await run(core, "m", "os.getpid()")
        stuck = submit(core, request_for("m", "wait_for('never')"))
    assert (await stuck)[0].startswith("UNAVAILABLE")
    assert not is_alive(pid)


def test_a_busy_model_dies_with_the_server(tmp_path):
    write(tmp_path, "m", "def initialize(self, args): print('busy'); wait_for('never')")
    program = f"""
import asyncio, pathlib
from netkiln.serve.core import Core
from netkiln.serve.options import Options
asyncio.run(Core(Options([pathlib.Path({str(tmp_path)!r})])).start())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"busy\n"
        server.send_signal(signal.SIGKILL)
        # The model shares the pipe, so its end shows that both have gone.
        assert select.select([server.stdout], [], [], 60)[0]
        assert server.stdout.read() == b""
