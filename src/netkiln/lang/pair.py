"""A function that returns two words in registers, as C++ does a small structure. Kernels return at most one."""

import llvmlite.binding as llvm

NAME = "netkiln_pair"


def pair_object(first: int, second: int) -> bytes:
    """Object code for this machine. The function ignores its arguments."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    source = f"define {{i64, i64}} @{NAME}() {{ ret {{i64, i64}} {{i64 {first}, i64 {second}}} }}"
    target = llvm.Target.from_triple(llvm.get_process_triple())
    with target.create_target_machine(reloc="pic", codemodel="small") as machine, llvm.parse_assembly(source) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return bytes(machine.emit_object(module))
