"""The loaded models, by name and version, and those that have been replaced but are still finishing."""

import asyncio
import math
import time
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any

from netkiln.serve.messages import ServeError, Status
from netkiln.serve.repository import check_name, find_models
from netkiln.serve.served import ServedModel, probe

UNLOAD_SECONDS = 3.0  # that an unloaded model has for its requests. Python code has as long as it takes


class Catalog:
    def __init__(self, repositories: Sequence[Path], exit_timeout_seconds: float) -> None:
        self.serving: dict[str, dict[int, ServedModel]] = {}  # in order of version
        self.retiring: list[ServedModel] = []
        self.reasons: dict[str, str] = {}  # why a model that was tried is not loaded
        self.failed_at_start: set[str] = set()  # and not loaded since
        self.is_closing = False
        self._repositories, self._deadline = repositories, math.inf
        self._unload_seconds = min(UNLOAD_SECONDS, exit_timeout_seconds)
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, name: str, version: str = "") -> ServedModel:
        versions = self.serving.get(name)
        if not versions:
            check_name(name)
            reason = f": {self.reasons[name]}" if name in self.reasons else ""
            raise ServeError(f"Request for unknown model: '{name}' is not found{reason}", Status.NOT_FOUND)
        if not version or version == "-1":
            return next(reversed(versions.values()))
        if not (version.isascii() and version.isdecimal() and len(version) < 20):
            raise ServeError(f"a model's version is a number, not {version[:40]!r}")
        if int(version) not in versions:
            raise ServeError(f"Request for unknown model: '{name}' version {version} is not found", Status.NOT_FOUND)
        return versions[int(version)]

    def versions(self, name: str, version: str = "") -> list[ServedModel]:
        """That one, or else all."""
        found = self.find(name, version)
        return [found] if version else list(self.serving[name].values())

    def models(self) -> list[ServedModel]:
        return [model for name in sorted(self.serving) for model in self.serving[name].values()]

    def is_model_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.find(name, version).is_ready
        except ServeError:
            return False

    async def probe_model(self, name: str, version: str = "") -> bool:
        return self.is_model_ready(name, version) and await probe([self.find(name, version)])

    def with_steps(self, models: Iterable[ServedModel]) -> set[ServedModel]:
        """These, and the loaded models that their steps run, however indirectly."""
        found: set[ServedModel] = set()
        while new := set(models) - found:
            found |= new
            steps = [step for model in new for step in model.config.ensemble_scheduling.step]
            models = [each for step in steps for each in self._running(step.model_name, step.model_version)]
        return found

    def _running(self, name: str, version: int) -> list[ServedModel]:
        versions = self.serving.get(name, {})
        return [model for number, model in versions.items() if number == (version if version > 0 else max(versions))]

    def index(self, ready_only: bool = False) -> list[dict[str, str]]:
        entries: list[dict[str, str]] = []
        for name in sorted({*find_models(self._repositories), *self.serving}):
            for model in self.serving.get(name, {}).values():
                state = {"state": "READY"} if model.is_ready else {"state": "UNAVAILABLE", "reason": "not ready"}
                entries.append({"name": name, "version": str(model.version), **state})
            if name not in self.serving:
                state = {"state": "UNAVAILABLE", "reason": self.reasons[name]} if name in self.reasons else {}
                entries.append({"name": name, **state})
        return [each for each in entries if each.get("state") == "READY" or not ready_only]

    def install(self, name: str, versions: dict[int, ServedModel]) -> None:
        """New requests go to `versions` from now on. The old ones that are not among them finish what they have."""
        old = [each for each in self.serving.pop(name, {}).values() if each not in versions.values()]
        if self.is_closing:
            # A reload that was under way may have kept versions that the stop has retired since.
            old, versions = [*old, *(each for each in versions.values() if not each.is_retired)], {}
        self.failed_at_start.discard(name)
        if versions:
            self.serving[name] = versions
            self.reasons.pop(name, None)
        else:
            self.reasons[name] = "unloaded"
        for model in old:
            model.is_retired = True
            for notify in model.on_retire:
                notify()
            self.retiring.append(model)
            self.in_background(self._retire(model))
        for model in self.retiring:
            if not versions and model.name == name and self._runs_compiled_code(model):
                model.deadline = min(model.deadline, time.monotonic() + self._unload_seconds)

    def _runs_compiled_code(self, model: ServedModel) -> bool:
        return any(each.platform != "ensemble" and each.config.backend != "python" for each in self.with_steps([model]))

    def in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """`close` waits for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self, timeout_seconds: float) -> None:
        self.is_closing, self._deadline = True, time.monotonic() + timeout_seconds
        # Models that are still working may call any other, so all stay until all are done.
        while self._may_wait() and any(model.is_busy for model in (*self.models(), *self.retiring)):
            await asyncio.sleep(0.01)
        for name in list(self.serving):
            self.install(name, {})
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _may_wait(self) -> bool:
        return time.monotonic() < self._deadline

    async def _retire(self, model: ServedModel) -> None:
        try:
            await model.retire(self._may_wait, for_sequences=lambda: model.name in self.serving)
        finally:
            self.retiring.remove(model)
