"""The loaded models, by name and version, and those that have been replaced but are still finishing."""

import asyncio
import math
import time
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from netkiln.serve.messages import ServeError, Status
from netkiln.serve.repository import check_name, find_models
from netkiln.serve.served import ServedModel

UNLOAD_SECONDS = 3.0  # that an unloaded model has for its requests. A Python model has as long as it takes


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

    def versions(self, name: str) -> list[ServedModel]:
        self.find(name)
        return list(self.serving[name].values())

    def models(self) -> list[ServedModel]:
        return [model for name in sorted(self.serving) for model in self.serving[name].values()]

    def is_model_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.find(name, version).is_ready
        except ServeError:
            return False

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
            old, versions = [*old, *versions.values()], {}
        self.failed_at_start.discard(name)
        if versions:
            self.serving[name] = versions
            self.reasons.pop(name, None)
        else:
            self.reasons[name] = "unloaded"
        for model in old:
            for notify in model.on_retire:
                notify()
            self.retiring.append(model)
            self.in_background(self._retire(model))
        for model in self.retiring:
            if not versions and model.name == name and model.config.backend != "python":
                model.deadline = min(model.deadline, time.monotonic() + self._unload_seconds)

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
