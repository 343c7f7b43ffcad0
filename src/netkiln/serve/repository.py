"""Triton's layout on disk: `REPOSITORY/MODEL/VERSION/FILE`, and loading a model from it."""

from __future__ import annotations

import asyncio
import importlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from netkiln.base.errors import FileError
from netkiln.serve.backend import Instance, Setup
from netkiln.serve.completion import ConfigError, complete
from netkiln.serve.config import ModelConfig, line_of, read_config, read_labels
from netkiln.serve.messages import ServeError
from netkiln.serve.served import ServedModel
from netkiln.serve.signature import Signature
from netkiln.serve.statistics import Statistics

if TYPE_CHECKING:
    from netkiln.serve.core import Core

CONFIG = "config.pbtxt"
_PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "ensemble": "ensemble", "python": "python", "netkiln": "netkiln"}
_FILES = {
    "netkiln": ("model.kiln", "model.onnx", "model.pt2"),
    "onnxruntime": ("model.kiln", "model.onnx"),
    "python": ("model.py",),
    "": ("model.kiln", "model.onnx", "model.pt2", "model.py"),
}


def check_name(name: str) -> None:
    if not name or name == "." or ".." in name or len(name) > 255 or any(each in name for each in "/\\\0"):
        raise ServeError(f"{name[:300]!r} is not a model's name: it must not be empty, or have '..' or a slash")


def find_models(repositories: Sequence[Path]) -> dict[str, list[Path]]:
    """Each name, with its folder in every repository that has it."""
    found: dict[str, list[Path]] = {}
    for repository in repositories:
        try:
            folders = sorted(each for each in repository.iterdir() if each.is_dir())
        except OSError as error:
            raise FileError(f"cannot read the model repository '{repository}': {error.strerror}") from None
        for folder in folders:
            if not folder.name.startswith((".", "__")) and folder.name != "lost+found":
                found.setdefault(folder.name, []).append(folder.absolute())
    return found


def fingerprint(folder: Path) -> object:
    """Changes when a file in the folder does."""
    entries = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in files:
            with suppress(OSError):
                status = os.stat(Path(parent, name))
                entries.append((parent, name, status.st_mtime_ns, status.st_size))
    return sorted(entries)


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
    def of_file(file: Path) -> ModelFiles:
        return ModelFiles(file.stem, file.absolute().parent, ModelConfig(), False, file.absolute())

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

    async def load(self, core: Core) -> dict[int, ServedModel]:
        """Every version that the policy picks, or none."""
        loaded: dict[int, ServedModel] = {}
        try:
            if self.config.name not in ("", self.name):
                raise ConfigError(f"the name '{self.config.name}' is not that of the folder, '{self.name}'", "name")
            self.config.name = self.name
            for version in self._versions():
                loaded[version] = await self._load_version(core, version)
        except BaseException as error:
            await asyncio.gather(*(each.stop() for model in loaded.values() for each in model.instances))
            path = self.folder / CONFIG
            if isinstance(error, ConfigError) and self.is_from_file and path.exists():
                raise FileError(f"{path}:{line_of(path, error.near)}: {error}") from None
            raise
        return loaded

    def _versions(self) -> list[int]:
        policy = self.config.version_policy
        kind = policy.WhichOneof("policy_choice") or "latest"
        if kind == "latest":
            policy.latest.num_versions = policy.latest.num_versions or 1
        if self.only_file:
            return [1]
        names = [each.name for each in self.folder.iterdir() if each.is_dir()]
        present = sorted(int(name) for name in names if name.isascii() and name.isdecimal() and str(int(name)) == name)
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
            kinds = "ONNX, .pt2, .kiln, Python and ensembles"
            raise ConfigError(f"'{backend}' models are not supported; {kinds} are", backend)
        names = (config.default_model_filename,) if config.default_model_filename else _FILES[backend]
        file = self.only_file or next((folder / name for name in names if (folder / name).exists()), None)
        if file is None:
            raise FileError(f"'{folder}' has no {' or '.join(names)}")
        config.default_model_filename = file.name
        if backend == "python" or (not backend and file.suffix == ".py" and not self.only_file):
            config.backend = "python"
            return "python", file
        config.backend = backend or ("netkiln" if file.suffix == ".pt2" else "onnxruntime")
        config.platform = config.platform or ("onnxruntime_onnx" if config.backend == "onnxruntime" else "")
        # A model with external data may be a folder.
        return "compiled", file / "model.onnx" if file.is_dir() else file

    async def _load_version(self, core: Core, version: int) -> ServedModel:
        config, statistics = ModelConfig(), Statistics()
        config.CopyFrom(self.config)
        kind, file = self._choose_backend(config, self.folder / str(version))
        signatures: list[Signature] = []
        model: ServedModel | None = None

        def complete_once() -> Signature:
            signatures.append(signatures[0] if signatures else complete(config))
            return signatures[0]

        def wake() -> None:
            if model:
                model.scheduler.dispatch()

        setup = Setup(core, self.name, version, self.folder, file, config, complete_once, statistics, wake)
        instances: list[Instance] = await importlib.import_module(f"netkiln.serve.{kind}").load(setup)
        try:
            labels = {each.name: self._labels(each.label_filename) for each in config.output if each.label_filename}
            model = ServedModel(version, config, complete_once(), instances, statistics, labels)
        except BaseException:
            await asyncio.gather(*(instance.stop() for instance in instances))
            raise
        model.keeps = self.uploaded
        return model

    def _labels(self, name: str) -> list[str]:
        if os.path.isabs(name) or ".." in Path(name).parts or not (self.folder / name).is_file():
            raise ConfigError(f"the model's folder has no labels file '{name}'", name)
        return read_labels(self.folder / name)
