"""Reads a `.pt2` file. It needs neither the devices nor the libraries that the model was exported with.

Unlike `torch.export.load`, this unpickles nothing. PyTorch still evaluates the text of the file's symbolic sizes.
"""

import json
import zipfile
from typing import IO, Any

from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants

from netkiln.base.errors import Error, FileError, UnsupportedError
from netkiln.base.files import PathLike, reading
from netkiln.frontends.aten.importer import keys_of
from netkiln.frontends.aten.operators import fused  # noqa: F401  (a program may use its operators)

_NAME = "model"  # what `torch.export.save` calls its one program
_WEIGHTS = (constants.WEIGHTS_CONFIG_FILENAME_FORMAT, constants.CONSTANTS_CONFIG_FILENAME_FORMAT)
_PICKLES = (f"{constants.WEIGHTS_DIR}{_NAME}.pt", f"{constants.CONSTANTS_DIR}{_NAME}.pt")
_OLD_PROGRAM = "serialized_exported_program.json"


class _OnCpu(PT2ArchiveReader):
    """Reads an archive as if its tensors had been on the CPU."""

    def read_bytes(self, name: str) -> bytes:
        def moved(entry: dict[str, Any]) -> dict[str, Any]:
            is_device = entry.keys() == {"type", "index"} and entry["type"] != "meta"
            return {"type": "cpu", "index": None} if is_device else entry

        data = super().read_bytes(name)
        return json.dumps(json.loads(data, object_hook=moved)).encode() if name.endswith(".json") else data


def read_program(path: PathLike) -> ExportedProgram:
    with reading(path) as file:
        try:
            _check_archive(file, path)
            file.seek(0)
            return _read(_OnCpu(file), path)
        except Error:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0][:300] or type(error).__name__
            raise FileError(f"'{path}' is damaged, or is not from torch.export.save: {reason}") from error


def _check_archive(file: IO[bytes], path: PathLike) -> None:
    """PyTorch's reader ignores checksums. Its writer leaves them 0 if it is told to."""
    with zipfile.ZipFile(file) as archive:
        if all(member.header_offset for member in archive.infolist()):  # what was found is an archive within it
            raise zipfile.BadZipFile("its end is missing")
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if _OLD_PROGRAM in names:
            raise UnsupportedError(f"'{path}' is from an old PyTorch. Load it and save it again with this version.")
        if "data.pkl" in names and constants.ARCHIVE_FORMAT_PATH not in names:
            advice = "Export the model with torch.export.export, and write it with torch.export.save."
            raise FileError(f"'{path}' is from torch.save or TorchScript, and holds no exported program. {advice}")
        for member in archive.infolist():
            with archive.open(member) as contents:
                while member.CRC and contents.read(2**20):
                    pass


def _read(archive: PT2ArchiveReader, path: PathLike) -> ExportedProgram:
    names, graph = archive.get_file_names(), constants.MODELS_FILENAME_FORMAT.format(_NAME)
    if graph not in names:
        raise FileError(f"'{path}' holds no exported program. Write one with torch.export.save.")
    if any(name in names for name in _PICKLES):
        raise UnsupportedError(f"'{path}' keeps its weights as a pickle. Save it again with this version of PyTorch.")
    for listing in _WEIGHTS:
        for name, payload in _package._load_payload_config(archive, listing.format(_NAME)).config.items():
            is_object = payload.path_name.startswith(
                (constants.CUSTOM_OBJ_FILENAME_PREFIX, constants.OPAQUE_OBJ_FILENAME_PREFIX)
            )
            if payload.use_pickle or is_object:
                raise UnsupportedError(f"'{path}' keeps '{name}' as a pickle, which could run any code")
    program = serialize._bytes_to_dataclass(schema.ExportedProgram, archive.read_bytes(graph))
    for entry in program.graph_module.module_call_graph:
        if signature := entry.signature:
            signature.in_spec, signature.out_spec = map(_with_plain_containers, (signature.in_spec, signature.out_spec))
    weights, others = _package._load_state_dict(archive, _NAME), _package._load_constants(archive, _NAME)
    return serialize.ExportedProgramDeserializer().deserialize(program, weights, others, None)


def _with_plain_containers(text: str) -> str:
    """Only the keys matter, so the library that defines a container need not be here."""

    def plain(spec: dict[str, Any]) -> dict[str, Any]:
        if spec["type"] is None:
            return spec
        children = list(map(plain, spec["children_spec"]))
        is_json = isinstance(spec["context"], str) and spec["context"].startswith("[")
        keys = keys_of(json.loads(spec["context"]) if is_json else None, len(children))
        if isinstance(keys, range):
            return {"type": "builtins.tuple", "context": "null", "children_spec": children}
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}

    protocol, spec = json.loads(text)
    return json.dumps([protocol, plain(spec)])
