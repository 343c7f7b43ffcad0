"""Models on the Hugging Face Hub: `hf://owner/repo[@revision]/file.onnx`, or without a file for a checkpoint."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from netkiln.base.errors import FileError, InputError
from netkiln.base.extras import missing_extra
from netkiln.base.files import PathLike
from netkiln.formats import kiln

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_FORM = "hf://owner/repo/file.onnx or hf://owner/repo@revision/file.onnx, or hf://owner/repo for a checkpoint"
# Of a checkpoint. Neither code nor pickled weights are fetched, nor the copies for other engines.
_WANTED = ("*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "[0-9]*_*/model.safetensors")
_UNWANTED = ("onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*")


def hub_address(path: PathLike) -> str | None:
    """None for a local file. `pathlib` makes `hf:/` of `hf://`, so that counts too unless there is such a file."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if text.startswith("hf://"):
        return text
    return f"hf://{text[4:]}" if text.startswith("hf:/") and not os.path.lexists(text) else None


def local_file(path: PathLike) -> PathLike:
    """`path` itself, or where the Hub's client keeps that model, with its external data."""
    if (address := hub_address(path)) is None:
        return path
    model = _parse(address)
    if not model.path_in_repo:
        return _checkpoint(model)
    file, name = _download(model), PurePosixPath(model.path_in_repo)
    if name.suffix in (".kiln", ".pt2"):
        return file
    # Local files are told apart by their contents. A stranger's must not bring native code under a harmless name.
    if kiln.is_kiln(file):
        raise FileError(f"'{address}' is not an ONNX model: it holds native code, but is not named .kiln")
    from netkiln.frontends.onnx.files import external_locations, read_model

    commit = file.parents[len(name.parts) - 1].name  # a branch could move between two downloads
    for location in external_locations(read_model(file, leaves_weights=True)):
        _download(replace(model, revision=commit, path_in_repo=posixpath.normpath(name.parent / location)))
    return file


def _parse(address: str) -> "HfUri":
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        names_a_file = address.rstrip("/").count("/") > 3
        raise missing_extra("hub" if names_a_file else "checkpoints", "an hf:// model") from None
    try:
        parsed = parse_hf_uri(address)
    except ValueError as error:
        raise InputError(f"{error}\nA model on the Hub is {_FORM}.") from None
    if parsed.type == "bucket" or (parsed.type != "model" and not parsed.path_in_repo):
        raise InputError(f"'{address}' names no file in a repository. Write {_FORM}.")
    return parsed


def _checkpoint(repository: "HfUri") -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with _explaining(repository), nullcontext() if os.isatty(2) else disable_progress_bars():
        patterns: dict[str, Any] = {"allow_patterns": list(_WANTED), "ignore_patterns": list(_UNWANTED)}
        return Path(snapshot_download(repository.id, revision=repository.revision, **patterns))


def _download(file: "HfUri") -> Path:
    from huggingface_hub import hf_hub_download

    with _explaining(file):
        return Path(hf_hub_download(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision))


@contextmanager
def _explaining(file: "HfUri") -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
        return
    except errors.GatedRepoError:
        reason = "the repository is gated. Ask for access on its page, and log in with 'hf auth login' or HF_TOKEN."
    except errors.RepositoryNotFoundError:
        reason = "there is no such repository. If it is private, log in with 'hf auth login' or HF_TOKEN."
    except errors.RevisionNotFoundError:
        reason = f"the repository has no revision '{file.revision or 'main'}'"
    except errors.RemoteEntryNotFoundError:
        reason = "the repository has no such file"
    except errors.LocalEntryNotFoundError as error:
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else f"asking the Hub failed: {_summary(error)}"
        reason = f"it is not in the cache, and {cause}"
    except Exception as error:  # the client's transports share no base class
        reason = _summary(error)
    what = f"'{file.path_in_repo}' from {file.id} on" if file.path_in_repo else f"{file.id} from"
    raise FileError(f"cannot fetch {what} the Hub: {reason}")


def _summary(error: Exception) -> str:
    cause = error.__cause__ or error
    return " ".join(str(cause).split())[:300] or type(cause).__name__
