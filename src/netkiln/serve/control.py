"""Model control: loading at the start, on request, and when the repository changes."""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from netkiln.base.errors import Error
from netkiln.serve.config import ModelConfig, merge_json
from netkiln.serve.host import Host
from netkiln.serve.loading import ModelFiles
from netkiln.serve.messages import ServeError, Status
from netkiln.serve.options import Options
from netkiln.serve.repository import check_name, find_models, fingerprint

log = logging.getLogger("netkiln.serve")

_LOADS_AT_ONCE = 4


class Control:
    def __init__(self, host: Host, options: Options) -> None:
        self._host, self._catalog, self._options = host, host.catalog, options
        self._fingerprints: dict[str, object] = {}
        self._overrides: dict[str, str | None] = {}  # the configurations that serving models were sent with
        self._asked_for: set[str] = set()  # and not loaded only as a step
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._poller: asyncio.Task[None] | None = None

    async def start(self) -> None:
        options = self._options
        if options.file:
            files = ModelFiles.of_file(options.file, options.name)
            self._catalog.install(files.name, await files.load(self._host))
        names = list(find_models(options.repositories))
        await self._load_all(names if options.control != "explicit" or "*" in options.load else options.load)
        self._catalog.failed_at_start = set(self._catalog.reasons)
        if options.control == "poll":
            self._poller = asyncio.create_task(self._poll())

    def stop_polling(self) -> None:
        if self._poller:
            self._poller.cancel()

    async def load(self, name: str, config_json: str | None = None, files: Mapping[str, bytes] | None = None) -> None:
        """Loads, or reloads what has changed, an ensemble's steps included. If that fails, the old goes on."""
        self._check_control(name)
        if files and not config_json:
            raise ServeError("a load with files needs a 'config' too")
        if not files:
            self._folder(name)
        # The load goes on if its client leaves, so that no half-started model is left behind.
        await asyncio.shield(self._catalog.in_background(self._load(name, config_json, files, renews_steps=True)))

    async def unload(self, name: str, dependents: bool = False) -> None:
        self._check_control(name)
        if not any(name in known for known in (self._catalog.serving, self._locks, self._catalog.reasons)):
            return
        async with self._locks[name]:
            unloaded = list(self._catalog.serving.get(name, {}).values())
            steps = [step for each in unloaded for step in each.config.ensemble_scheduling.step]
            self._catalog.install(name, {})
            self._asked_for.discard(name)
        while dependents and any(model.is_busy for model in unloaded):
            await asyncio.sleep(0.01)
        for step in steps if dependents else ():
            in_use = {
                each.model_name for model in self._catalog.models() for each in model.config.ensemble_scheduling.step
            }
            if step.model_name not in in_use | self._asked_for:
                await self.unload(step.model_name, dependents)

    def _check_control(self, name: str) -> None:
        check_name(name)
        if self._options.control != "explicit":
            raise ServeError("loading and unloading are off; start the server with --model-control-mode=explicit")
        if self._catalog.is_closing:
            raise ServeError("the server is stopping", Status.UNAVAILABLE)

    def _folder(self, name: str) -> Path:
        folders = find_models(self._options.repositories).get(name)
        if not folders:
            raise ServeError(f"failed to load '{name}': no model repository has it", Status.NOT_FOUND)
        if len(folders) > 1:
            raise ServeError(f"failed to load '{name}': it is in both '{folders[0].parent}' and '{folders[1].parent}'")
        return folders[0]

    def _read(self, name: str, config_json: str | None, files: Mapping[str, bytes] | None) -> ModelFiles:
        if not config_json:
            self._fingerprints[name] = fingerprint(self._folder(name))
            return ModelFiles.in_folder(self._folder(name))
        try:
            config = merge_json(ModelConfig(), json.loads(config_json))
        except (ValueError, RecursionError) as error:
            raise ServeError(f"the model configuration is not JSON: {error}") from None
        return (
            ModelFiles.of_upload(name, config, files) if files else ModelFiles(name, self._folder(name), config, False)
        )

    async def _load(
        self,
        name: str,
        config_json: str | None = None,
        files: Mapping[str, bytes] | None = None,
        needed_by: tuple[str, ...] = (),
        renews_steps: bool = False,
    ) -> None:
        try:
            model_files = self._read(name, config_json, files)
            for other in model_files.needs:
                if other in (*needed_by, name):
                    raise ServeError(f"ensembles contain each other: {' -> '.join((*needed_by, name, other))}")
                is_serving = other in self._catalog.serving
                if not is_serving or (renews_steps and self._is_from_repository(other)):
                    override = self._overrides.get(other) if is_serving else None
                    await self._load(other, override, needed_by=(*needed_by, name), renews_steps=renews_steps)
            async with self._locks[name]:
                self._catalog.install(name, await model_files.load(self._host))
                self._overrides[name] = config_json
                if not needed_by:
                    self._asked_for.add(name)
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("model '%s' failed to load", name)
            outcome = ", and goes on as it was" if name in self._catalog.serving else ""
            log.error("model '%s' failed to load%s: %s", name, outcome, error)
            self._catalog.reasons[name] = str(error)
            raise ServeError(f"failed to load '{name}': {error}") from None
        log.info("model '%s' is ready", name)

    def _is_from_repository(self, name: str) -> bool:
        return not self._catalog.find(name).keeps and name in find_models(self._options.repositories)

    async def _load_all(self, names: Sequence[str]) -> None:
        """Ensembles go last. A model that fails leaves the others to load."""
        gate = asyncio.Semaphore(_LOADS_AT_ONCE)

        async def load_one(name: str) -> None:
            async with gate:
                with suppress(ServeError):
                    await self._load(name)

        def is_ensemble(name: str) -> bool:
            with suppress(Error):
                return bool(ModelFiles.in_folder(self._folder(name)).needs)
            return False

        ensembles = list(filter(is_ensemble, names))
        await asyncio.gather(*(load_one(name) for name in names if name not in ensembles))
        for name in ensembles:
            await load_one(name)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._options.poll_seconds)
            try:
                found = await asyncio.to_thread(find_models, self._options.repositories)
            except Error as error:
                log.error("%s", error)
                continue
            for name in self._fingerprints.keys() - found.keys():
                del self._fingerprints[name]
                self._catalog.install(name, {})
            now = {name: await asyncio.to_thread(fingerprint, folders[0]) for name, folders in found.items()}
            changed = [name for name in now if now[name] != self._fingerprints.get(name)]
            await asyncio.shield(self._catalog.in_background(self._load_all(changed)))
