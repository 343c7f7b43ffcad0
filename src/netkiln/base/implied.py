"""Asks LLVM which features a CPU implies.

llvmlite has no call for that. But LLVM inlines a function only into one that has all its features, so the answer is
in what gets inlined. LLVM ends the process over some names, so for a user's names this file runs as a script.
"""

import re
import sys
from collections.abc import Sequence

import llvmlite.binding as llvm

_ARITHMETIC = """
define float @arithmetic(float %x, ptr %place) {
  %vector = load <4 x float>, ptr %place
  %squares = fmul <4 x float> %vector, %vector
  store <4 x float> %squares, ptr %place
  %square = fmul float %x, %x
  ret float %square
}"""


def implied_features(triple: str, cpu: str, feature_text: str, abi: str, asked: Sequence[str]) -> list[str]:
    """Those of `asked` that `cpu` has, once it is changed by `feature_text`, such as "+avx2,-fma"."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    lines = [f'target triple = "{triple}"', "declare void @effect()", _ARITHMETIC]
    for number, name in enumerate(asked):
        with_it = f"{feature_text},+{name}".lstrip(",")
        lines.append(f'define void @needs{number}() "target-features"="{with_it}" {{ call void @effect() ret void }}')
        lines.append(f"define void @asks{number}() {{ call void @needs{number}() ret void }}")
    target = llvm.Target.from_triple(triple)
    with (
        target.create_target_machine(cpu, feature_text, codemodel="small", abiname=abi) as machine,
        llvm.parse_assembly("\n".join(lines)) as module,
        llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)) as passes,
        passes.getModulePassManager() as manager,
    ):
        manager.run(module, passes)
        not_inlined = set(map(int, re.findall(r"call void @needs(\d+)", str(module))))
        machine.emit_assembly(module)  # fails if there can be no code for this CPU
    return [name for number, name in enumerate(asked) if number not in not_inlined]


if __name__ == "__main__":
    print(*implied_features(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4], sys.argv[5:]))
