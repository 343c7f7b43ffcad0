"""Loads a model from its files: picks its versions, and a back end for each."""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from netkiln.base.errors import FileError
from netkiln.serve import ensemble
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.catalog import Catalog
from netkiln.serve.completion import ConfigError
from netkiln.serve.config import ModelConfig, line_of, read_config, read_labels
from netkiln.serve.host import Host
from netkiln.serve.ignored import ignored_fields
from netkiln.serve.messages import ServeError
from netkiln.serve.python.instance import start_instances
from netkiln.serve.repository import Fingerprint, fingerprint, is_checkpoint, is_version
from netkiln.serve.served import ServedModel
from netkiln.serve.statistics import Statistics
from netkiln.serve.warmup import warm_up

log = logging.getLogger("netkiln.serve")

CONFIG = "config.pbtxt"
_PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "ensemble": "ensemble", "python": "python", "netkiln": "netkiln"}
_FILES = {
    "netkiln": ("model.kiln", "model.onnx", "model.pt2"),
    "onnxruntime": ("model.kiln", "model.onnx"),
    "python": ("model.py",),
    "": ("model.kiln", "model.onnx", "model.pt2", "model.py"),
}


@dataclass
class ModelFiles:
    name: str
    folder: Path
    config: Any
    is_from_file: bool = True  # whether errors can point into config.pbtxt
    only_file: Path | None = None  # for a model that is served without a repository
    uploaded: tempfile.TemporaryDirectory[str] | None = None

    @staticmethod
    def in_folder(folder: Path) -> ModelFiles:
        return ModelFiles(folder.name, folder, read_config(folder / CONFIG))

    @staticmethod
    def of_file(file: Path, name: str | None) -> ModelFiles:
        place = file.absolute()
        return ModelFiles(name or file.stem, place.parent, ModelConfig(), False, place)

    @staticmethod
    def of_upload(name: str, config: Any, files: Mapping[str, bytes]) -> ModelFiles:
        uploaded = tempfile.TemporaryDirectory(prefix="netkiln-model-")
        folder = Path(uploaded.name, name)
        for relative, contents in files.items():
            path = PurePosixPath(relative)
            if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in relative:
                raise ServeError(f"the file {relative!r} would lie outside the model's folder")
            try:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(contents)
            except OSError as error:
                raise ServeError(f"cannot store the file {relative!r}: {error.strerror}") from None
        return ModelFiles(name, folder, config, False, uploaded=uploaded)

    @property
    def needs(self) -> list[str]:
        """The models that must be loaded first."""
        return list(dict.fromkeys(step.model_name for step in self.config.ensemble_scheduling.step))

    async def load(self, host: Host) -> dict[int, ServedModel]:
        """Every version that the policy picks, or none. One that is serving and has not changed is kept."""
        loaded: dict[int, ServedModel] = {}
        kept: dict[int, ServedModel] = {}
        try:
            if self.config.name not in ("", self.name):
                raise ConfigError(f"the name '{self.config.name}' is not that of the folder, '{self.name}'", "name")
            self.config.name = self.name
            files = frozenset() if self.only_file else await asyncio.to_thread(fingerprint, self.folder)
            for version in self._versions():
                origin = self._origin(host.catalog, version, files)
                current = host.catalog.serving.get(self.name, {}).get(version)
                if current and current.origin == origin and current.is_ready:
                    kept[version] = current
                else:
                    loaded[version] = await self._load_version(host, version, warns=not loaded)
                    loaded[version].origin = origin
        except BaseException as error:
            await asyncio.gather(*(each.stop() for model in loaded.values() for each in model.instances))
            path = self.folder / CONFIG
            if isinstance(error, ConfigError) and self.is_from_file and path.exists():
                raise FileError(f"{path}:{line_of(path, error.near)}: {error}") from None
            raise
        for model in kept.values():
            model.config.version_policy.CopyFrom(self.config.version_policy)
        return dict(sorted((loaded | kept).items()))

    def _origin(self, catalog: Catalog, version: int, files: Fingerprint) -> object:
        """All that one version depends on: not the other versions, nor how the configuration is spelled."""
        config = ModelConfig()
        config.CopyFrom(self.config)
        config.ClearField("version_policy")
        own = {each for each in files if each[0] == str(version) or not (is_version(each[0]) or each[0] == CONFIG)}
        steps = [{n: each.origin for n, each in catalog.serving.get(name, {}).items()} for name in self.needs]
        return self.folder, config, own, steps

    def _versions(self) -> list[int]:
        policy = self.config.version_policy
        kind = policy.WhichOneof("policy_choice") or "latest"
        if kind == "latest":
            policy.latest.num_versions = policy.latest.num_versions or 1
        if self.only_file:
            return [1]
        names = [each.name for each in self.folder.iterdir() if each.is_dir()]
        present = sorted(int(name) for name in names if is_version(name))
        if not present and self.needs:
            return [1]  # an ensemble's version folder is empty, so git drops it
        if not present:
            raise FileError(f"'{self.folder}' has no version folder. Put the model's file in '{self.folder / '1'}'.")
        if kind == "specific":
            if missing := set(policy.specific.versions) - set(present):
                raise ConfigError(f"version {min(missing)} has no folder", "specific")
            if not policy.specific.versions:
                raise ConfigError("the version policy names no version", "specific")
            return sorted(set(policy.specific.versions))
        return present if kind == "all" else present[-policy.latest.num_versions :]

    def _choose_backend(self, config: Any, folder: Path) -> tuple[str, Path]:
        backend = config.backend or _PLATFORMS.get(config.platform, config.platform)
        if backend == "ensemble" or config.HasField("ensemble_scheduling"):
            config.platform = "ensemble"
            return "ensemble", folder
        if backend not in _FILES:
            kinds = "ONNX, .pt2, .kiln, checkpoints, Python and ensembles"
            raise ConfigError(f"'{backend}' models are not supported; {kinds} are", backend)
        names = (config.default_model_filename,) if config.default_model_filename else _FILES[backend]
        file = self.only_file or next((folder / name for name in names if (folder / name).exists()), None)
        if (checkpoint := file or folder).is_dir() and is_checkpoint(checkpoint) and backend in ("", "netkiln"):
            config.backend = "netkiln"
            return "compiled", checkpoint
        if file is None:
            raise FileError(f"'{folder}' has no {' or '.join(names)}")
        config.default_model_filename = file.name
        if backend == "python" or (not backend and file.suffix == ".py" and not self.only_file):
            config.backend = "python"
            return "python", file
        config.backend = backend or ("netkiln" if file.suffix == ".pt2" else "onnxruntime")
        config.platform = config.platform or ("onnxruntime_onnx" if config.backend == "onnxruntime" else "")
        # A model with external data may be a folder.
        return "compiled", file / "model.onnx" if file.is_dir() and not self.only_file else file

    async def _load_version(self, host: Host, version: int, warns: bool) -> ServedModel:
        config = ModelConfig()
        config.CopyFrom(self.config)
        kind, file = self._choose_backend(config, self.folder / str(version))
        model: ServedModel | None = None

        def wake() -> None:
            if model:
                model.scheduler.dispatch()

        weights = host.options.weights if self.only_file or (kind == "compiled" and file.is_dir()) else None
        setup = Setup(self.name, version, self.folder, file, config, Statistics(), wake, weights=weights)
        instances = await _start(kind, setup, host)
        try:
            labels = {each.name: self._labels(each.label_filename) for each in config.output if each.label_filename}
            if kind != "ensemble":
                await warm_up(setup, instances)
            model = ServedModel(setup, instances, labels, host.response_cache)
        except BaseException:
            await asyncio.gather(*(instance.stop() for instance in instances))
            raise
        ignored = ignored_fields(self.config, config, "text" if setup.task else kind, is_cached=bool(model.cache))
        if warns and ignored:
            log.warning("model '%s': ignoring %s", self.name, ", ".join(ignored))
        model.keeps = self.uploaded
        return model

    def _labels(self, name: str) -> list[str]:
        if os.path.isabs(name) or ".." in Path(name).parts or not (self.folder / name).is_file():
            raise ConfigError(f"the model's folder has no labels file '{name}'", name)
        labels = read_labels(self.folder / name)
        if not any(labels):
            log.warning("model '%s': the labels file '%s' is empty", self.name, name)
        return labels


async def _start(kind: str, setup: Setup, host: Host) -> Sequence[Instance]:
    if kind == "ensemble":
        return await ensemble.load(setup, host)
    if kind == "python":
        return await start_instances(setup, host)
    from netkiln.serve import compiled  # a repository of Python models starts without the runtime

    return await compiled.load(setup, host.options)
