"""A Python model's own `is_ready`."""

import asyncio

import pytest

from netkiln.serve.http.calls import Call
from netkiln.serve.http.routes import Routes
from netkiln.serve.messages import ServeError
from tests.serve.python_models import CONFIG, in_event_loop, run, serving, until, write

SCRIPTED_PROBE = """
answer = "True"

def is_ready(self):
    return eval(self.answer)
"""


def saying(answer):
    return f"self.answer = {answer!r}\n1"


@pytest.mark.parametrize("kind", ["def", "async def"])
@in_event_loop
async def test_the_models_word_decides_readiness_but_turns_no_request_away(tmp_path, kind):
    write(tmp_path, "a", SCRIPTED_PROBE.replace("def", kind))
    write(tmp_path, "b", "is_ready = False")  # which is no method
    async with serving(tmp_path) as core:
        for answer in ("False", "1", "1 / 0", "True"):
            assert await run(core, "a", saying(answer)) == "1"
            is_ready = answer == "True"
            assert (await core.catalog.probe_model("a"), await core.probe()) == (is_ready, is_ready)
            assert await run(core, "b", "str(pb_utils.is_model_ready('a'))") == str(is_ready)
        busy = asyncio.create_task(run(core, "a", "mark('busy')\nwait_for('go')\n1"))
        await until((tmp_path / "busy").exists)
        assert await core.catalog.probe_model("a")
        (tmp_path / "go").touch()
        await busy


@in_event_loop
async def test_every_instance_is_asked_and_only_a_strict_server_minds(tmp_path):
    write(tmp_path, "a", SCRIPTED_PROBE, config=CONFIG + "instance_group { count: 2 }")
    async with serving(tmp_path, strict_readiness=False) as core:
        await run(core, "a", saying("False"))
        routes = Routes(core)
        assert (await routes.find("GET", "/v2/health/ready")(Call({}, b""))).code == 200
        with pytest.raises(ServeError, match="is not ready"):
            await routes.find("GET", "/v2/models/a/ready")(Call({}, b""))


@in_event_loop
async def test_a_probe_that_hangs_or_kills_its_process_means_not_ready(tmp_path, monkeypatch):
    write(tmp_path, "a", SCRIPTED_PROBE)
    async with serving(tmp_path) as core:
        await run(core, "a", saying("self.seen.append(1) or mark('asked') or wait_for('go') or True"))
        with monkeypatch.context() as patch:
            patch.setattr("netkiln.serve.python.process.PROBE_SECONDS", 0.01)
            assert [await core.probe(), await core.probe()] == [False, False]
        assert await run(core, "a", "wait_for('asked')\nlen(self.seen)") == "1"
        (tmp_path / "go").touch()
        assert await core.probe()
        await run(core, "a", saying("os._exit(1)"))
        assert not await core.probe()
        await until(lambda: core.is_ready)
        assert await core.probe()
