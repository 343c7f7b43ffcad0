"""From a module to machine code. The rest of `lang` only writes text; importing this loads LLVM."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from netkiln.lang.module import Module
from netkiln.lang.target import Target


def object_code(module: Module) -> bytes:
    with _machine(module.target) as machine, _optimised(module, machine) as optimised:
        return bytes(machine.emit_object(optimised))


def assembly(module: Module) -> str:
    with _machine(module.target) as machine, _optimised(module, machine) as optimised:
        return str(machine.emit_assembly(optimised))


def _optimised(module: Module, machine: Any) -> Any:
    # A context of its own, because the global one never frees its constants and types.
    parsed = llvm.parse_assembly(module.text(str(machine.target_data)), llvm.create_context())
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels spell out their vectors and their unrolling.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    with llvm.create_pass_builder(machine, options) as passes, passes.getModulePassManager() as manager:
        manager.run(parsed, passes)
        # Closing it frees nothing: in llvmlite 0.50 a base class's empty `_dispose` hides the real one.
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
    return parsed


@cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _start_llvm()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.feature_text, opt=2, reloc="pic", codemodel="small", abiname=target.abi
    )
