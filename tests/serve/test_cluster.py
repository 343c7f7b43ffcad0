"""What a replica refuses, and the application's arguments. None of it needs Ray."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import netkiln as nk
from netkiln.serve import cluster
from netkiln.serve.cluster.arguments import read_arguments
from netkiln.serve.cluster.core import ReplicaCore
from netkiln.serve.messages import ServeError, Status
from tests.serve.python_models import CONFIG, is_alive, run, write


@asynccontextmanager
async def replica(repository, **arguments):
    core = ReplicaCore(read_arguments({"model_repository": repository, **arguments}).options)
    await core.start()
    try:
        yield core
    finally:
        await core.stop()


def test_only_a_sequence_that_stays_in_the_replica_is_served(tmp_path, caplog):
    write(tmp_path, "caller")
    write(tmp_path, "counter", config=CONFIG + " sequence_batching {}")
    count = "self.seen.append(1) or len(self.seen)"

    async def check():
        async with replica(tmp_path) as core:
            for flags in {"sequence_start": True}, {}, {"sequence_end": True}:
                with pytest.raises(ServeError, match="start and end in one request") as refusal:
                    await run(core, "counter", count, sequence_id=7, **flags)
                assert refusal.value.status is Status.UNSUPPORTED
            assert await run(core, "counter", count, sequence_id=7, sequence_start=True, sequence_end=True) == "1"
            calls = f"' '.join(call('counter', {count!r}, correlation_id=8, flags=each) for each in (1, 0, 2))"
            assert await run(core, "caller", calls) == "2 3 4"

    asyncio.run(check())
    assert "model 'counter' takes sequences" in caplog.text


def test_the_models_are_chosen_once(tmp_path):
    for name in "abc":
        write(tmp_path, name)

    async def check():
        async with replica(tmp_path, load_model="a,b") as core:
            for attempt in core.control.load("c"), core.control.unload("a"):
                with pytest.raises(ServeError, match="only one replica"):
                    await attempt
            assert "only one replica" in await run(core, "a", "pb_utils.unload_model('b')")
            assert sorted(core.catalog.serving) == ["a", "b"]

    asyncio.run(check())


def test_a_replica_with_a_broken_model_does_not_start_and_leaves_no_process(tmp_path):
    write(tmp_path, "good", "def initialize(self, args): open(path('pid'), 'w').write(str(os.getpid()))")
    write(tmp_path, "bad", source="import absent_package")
    core = ReplicaCore(read_arguments({"model_repository": tmp_path}).options)
    with pytest.raises(nk.Error, match=r"(?s)'bad'.*absent_package"):
        asyncio.run(core.start())
    assert not is_alive((tmp_path / "pid").read_text())


def test_arguments_are_read_from_text_and_from_yaml(tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    common = {"model_control_mode": "poll", "replicas": "auto", "token_file": str(tmp_path / "token")}
    text = read_arguments({**common, "model_repository": "m", "threads": "2", "max_request_bytes": "99"})
    assert text == read_arguments({**common, "model_repository": ["m"], "threads": 2, "max_request_bytes": 99})
    assert (text.options.control, text.replicas, text.threads) == ("poll", "auto", 2)
    assert (text.settings.token, text.settings.max_body_bytes) == ("sesame", 99)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model_repository": ""}, "give model_repository=DIR"),
        ({"http_port": 1}, "no argument 'http_port'"),
        ({"model_control_mode": "explicit"}, "only one replica"),
        ({"model_control_mode": "often"}, "none or poll"),
        ({"model_control_mode": "poll", "load_model": "a"}, "does not take load_model"),
        ({"replicas": 0}, "replicas is a whole number"),
        ({"threads": "two"}, "threads is a whole number"),
        ({"token_file": ""}, "cannot read the token"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(nk.Error, match=cause):
        read_arguments({"model_repository": "models", **arguments})


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    with pytest.raises(nk.Error, match=r"pip install 'netkiln\[ray\]'"):
        cluster.app({"model_repository": "models"})
