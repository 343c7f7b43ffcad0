"""Loads and unloads, and what they may meet."""

import asyncio

from tests.serve.python_models import CONFIG, in_event_loop, run, serving, until, write


def write_ensemble(repository, name, step):
    maps = 'input_map { key: "code" value: "code" } output_map { key: "y" value: "y" }'
    (repository / name).mkdir(exist_ok=True)
    scheduling = f'ensemble_scheduling {{ step {{ model_name: "{step}" {maps} }} }}'
    (repository / name / "config.pbtxt").write_text(CONFIG + scheduling)


@in_event_loop
async def test_an_unloaded_ensemble_of_python_models_finishes_its_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("netkiln.serve.catalog.UNLOAD_SECONDS", 0)
    write(tmp_path, "a")
    write_ensemble(tmp_path, "inner", "a")
    write_ensemble(tmp_path, "outer", "inner")
    async with serving(tmp_path) as core:
        answer = asyncio.create_task(run(core, "outer", "mark('busy')\nwait_for('go')\n1"))
        await until((tmp_path / "busy").exists)
        await core.control.unload("outer")
        await asyncio.sleep(0.03)
        (tmp_path / "go").touch()
        assert await answer == "1"


@in_event_loop
async def test_a_change_may_not_make_ensembles_contain_each_other(tmp_path):
    write(tmp_path, "a")
    write_ensemble(tmp_path, "inner", "a")
    write_ensemble(tmp_path, "outer", "inner")
    async with serving(tmp_path, control="poll", poll_seconds=0.01) as core:
        write_ensemble(tmp_path, "inner", "outer")
        await until(lambda: "contain each other" in core.catalog.reasons.get("inner", ""))
        assert core.is_ready
        assert await run(core, "outer", "1") == "1"


@in_event_loop
async def test_a_stop_during_a_reload_finalizes_a_kept_version_once_and_whole(tmp_path):
    finalize = "def finalize(self): mark('finalizing'), wait_for('second has gone'), mark('finalized')"
    config = CONFIG + "version_policy { all {} }"
    first = write(tmp_path, "a", finalize, config=config)
    slow = "    def initialize(self, args): mark('loading'), wait_for('finalizing')\n"
    slow += "    def finalize(self): mark('second has gone')\n"
    async with serving(tmp_path) as core:
        (tmp_path / "a" / "2").mkdir()
        (tmp_path / "a" / "2" / "model.py").write_text((first / "model.py").read_text() + "\n" + slow)
        loading = asyncio.create_task(core.control.load("a"))
        await until((tmp_path / "loading").exists)
    await loading
    assert (tmp_path / "finalized").exists()


@in_event_loop
async def test_an_empty_labels_file_is_warned_of(tmp_path, caplog):
    write(tmp_path, "a", config=CONFIG.replace('name: "y"', 'name: "y" label_filename: "labels.txt"'))
    (tmp_path / "a" / "labels.txt").touch()
    async with serving(tmp_path) as core:
        assert core.is_ready
    assert "the labels file 'labels.txt' is empty" in caplog.text
