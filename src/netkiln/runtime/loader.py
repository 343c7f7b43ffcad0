"""Brings object code into this process."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from netkiln.base import cpu, system
from netkiln.base.dtypes import Array
from netkiln.base.errors import FileError, UnsupportedError
from netkiln.base.features import DETECTABLE, host_features, needed
from netkiln.base.pages import fresh_pages
from netkiln.formats import abi
from netkiln.formats.kiln import Artifact, Manifest

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_void_p)
_OBJECT_HEAD, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


def address_of(array: Array) -> int:
    """NumPy's C interface puts it just after the object's head. `array.ctypes` takes ten times as long to tell."""
    return _word_at(id(array) + _OBJECT_HEAD).value


def _platform(triple: str) -> tuple[str, str]:
    return cpu.architecture_of(triple), system.system_of(triple)


def check_runs_here(manifest: Manifest) -> None:
    wanted, here = _platform(manifest.triple), _platform(llvm.get_process_triple())
    suggestion = cpu.x86_level(host_features()) if here[0] == "x86_64" else "host"
    advice = f"Compile it with the target '{suggestion}' to run it here."
    if wanted != here:
        raise UnsupportedError(f"the model was compiled for {' '.join(wanted)}, but this is {' '.join(here)}. {advice}")
    missing = [each for each in needed(manifest.features) if each not in host_features()]
    if here[0] == "aarch64":  # whose other features, such as strict-align, are not instructions that a CPU reports
        missing = [each for each in missing if each in DETECTABLE["aarch64"]]
    if missing:
        raise UnsupportedError(
            f"the model was compiled for {manifest.target}, but this CPU lacks {', '.join(missing)}. {advice}"
        )


class Library:
    """Loaded code, which is unloaded when nothing refers to it."""

    def __init__(self, code: bytes, *exports: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        # LLVM's older linker maps each section apart, and aborts if two land too far from each other.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        try:
            self._tracker: Any = builder.link(self._jit, "model")
        except RuntimeError as error:
            raise FileError(f"the model's code cannot be loaded: {error}") from None

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def keep_forever(self) -> None:
        self._tracker.detach()
        self._jit.detach()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # The tracker belongs to the JIT, so it has to go first. At exit, llvmlite may be gone already.
        if hasattr(self, "_tracker") and not is_exiting():
            self._tracker.close()


class Code:
    """An artifact's entry function, loaded, with its weights and the thread pool."""

    def __init__(self, artifact: Artifact) -> None:
        self.manifest, self._weights = artifact.manifest, artifact.weights
        self.weights_address = address_of(self._weights)
        self.pool = shared_pool(artifact.pool_code, artifact.manifest.pool_version)
        self._library = Library(artifact.code, abi.ENTRY)
        self.entry: Callable[[int], int] = _ENTRY(self._library.address(abi.ENTRY))


@dataclass
class Pool:
    version: int
    parallel: int
    clock: int
    memory: Array

    def note_cores(self) -> None:
        if self.version > 1:
            self.memory.view(np.intp)[0] = system.default_threads()


_pools: list[Pool] = []  # the newest last. An older one serves only the models that were loaded before the next
_loading = threading.Lock()


def shared_pool(code: bytes, version: int) -> Pool:
    """The process's thread pool, from the newest code that has been offered. Its threads start when first needed."""
    with _loading:
        if not _pools or _pools[-1].version < version:
            library = Library(code, abi.POOL_SIZE, abi.PARALLEL, abi.CLOCK)
            size = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(library.address(abi.POOL_SIZE))()
            pool = Pool(version, library.address(abi.PARALLEL), library.address(abi.CLOCK), fresh_pages(size))
            pool.note_cores()
            # The workers outlive the interpreter, so their code and their memory must too.
            library.keep_forever()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool.memory))
            _pools.append(pool)
        return _pools[-1]


def _after_fork() -> None:
    """The child has none of the workers, and perhaps a copy of a job that was under way."""
    global _loading
    _loading = threading.Lock()
    for pool in _pools:
        pool.memory[:] = 0
        pool.note_cores()


os.register_at_fork(after_in_child=_after_fork)

# LLVM's lock must not be forked while another thread holds it.
_llvm_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release)
