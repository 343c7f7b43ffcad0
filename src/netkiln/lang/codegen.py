"""From a module to machine code. The rest of `lang` only writes text; importing this loads LLVM."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, as_completed
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from netkiln.base.parallel import in_parallel
from netkiln.base.spinner import show_stage
from netkiln.lang import elf
from netkiln.lang.module import Module
from netkiln.lang.target import Target

_PART_LENGTH = 60_000  # characters of IR. It does not follow the cores, so that the code is the same on any machine
_MOST_THREADS = 16
_unlocked_calls = threading.Semaphore(_MOST_THREADS)


def object_code(module: Module) -> bytes:
    with compiling(module) as result:
        return result()


@contextmanager
def compiling(module: Module) -> Iterator[Callable[[], bytes]]:
    """Starts on the module's parts on several cores. The function that it yields waits for the object code."""
    target = module.target
    can_join = target.architecture in ("x86_64", "aarch64") and "linux" in target.triple and not target.big_endian
    texts = module.parts(_PART_LENGTH) if can_join and target.pointer_bits == 64 else [module.text()]
    _start_llvm()
    longest_first = sorted(texts, key=len, reverse=True)
    with in_parallel(partial(_generate, target=target), longest_first, _MOST_THREADS) as parts:
        yield partial(_joined, parts)


def _joined(parts: list[Future[bytes]]) -> bytes:
    for done, _ in enumerate(as_completed(parts), 1):
        show_stage(f"generating code, {done} of {len(parts)} parts" if done < len(parts) else "")
    objects = [each.result() for each in parts]
    return elf.join(objects) if len(objects) > 1 else objects[0]


def assembly(module: Module) -> str:
    _start_llvm()
    return _generate(module.text(), module.target, as_object=False).decode()


def _generate(text: str, target: Target, as_object: bool = True) -> bytes:
    # A context of its own, because the global one never frees its constants and types, and serves only one thread.
    with _machine(target) as machine, llvm.create_context() as context:
        head = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        with llvm.parse_assembly(head + text, context) as parsed, ffi.OutputString() as error:
            parsed.verify()
            _optimise(parsed, machine)
            buffer = _unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory, machine, parsed, int(as_object), error)
            if not buffer:
                raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _optimise(parsed: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=1)  # level 2 takes longer, and its code is no faster
    # Kernels spell out their vectors and their unrolling.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    # Nothing is inlined, so the passes over a whole module would find nothing to do.
    for function in (each for each in parsed.functions if not each.is_declaration):
        with llvm.create_pass_builder(machine, options) as passes, passes.getFunctionPassManager() as manager:
            _unlocked(ffi.lib.LLVMPY_RunNewFunctionPassManager, manager, function, passes)
            # Closing it frees nothing: in llvmlite 0.50 a base class's empty `_dispose` hides the real one.
            llvm.newpassmanagers.NewPassManager._dispose(manager)
            manager.detach()


def _unlocked(function: Any, *arguments: object) -> Any:
    """llvmlite lets one thread at a time into LLVM, which needs that only of threads that share a context."""
    with _unlocked_calls:
        return function._cfn(*arguments)


def _hold_calls() -> None:
    """LLVM's own locks must not be forked while another thread holds them."""
    with _forking:
        for _ in range(_MOST_THREADS):
            _unlocked_calls.acquire()


def _allow_calls() -> None:
    _unlocked_calls.release(_MOST_THREADS)


def _after_fork() -> None:
    global _unlocked_calls, _forking
    _unlocked_calls, _forking = threading.Semaphore(_MOST_THREADS), threading.Lock()


_forking = threading.Lock()
os.register_at_fork(before=_hold_calls, after_in_parent=_allow_calls, after_in_child=_after_fork)


@cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.feature_text, opt=2, reloc="pic", codemodel="small", abiname=target.abi
    )
