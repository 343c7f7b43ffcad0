"""Stage 5: the kernels, the entry function and the thread pool, as machine code. Only this stage touches LLVM."""

from dataclasses import dataclass

from netkiln.compiler.emit.artifact import manifest_of, weights_of
from netkiln.compiler.emit.call_table import CallTable
from netkiln.compiler.emit.entry import emit_entry
from netkiln.compiler.emit.registers import Registers
from netkiln.compiler.emit.thread_pool import pool_object
from netkiln.compiler.plan.program import Checks, Plan
from netkiln.formats.kiln import Artifact, Manifest, pack_attachments
from netkiln.lang import Module, codegen


@dataclass(frozen=True)
class Emitted:
    plan: Plan
    module: Module
    manifest: Manifest

    def artifact(self) -> Artifact:
        with codegen.compiling(self.module) as code:
            pool_code, weights = pool_object(self.plan.target), weights_of(self.plan)
            texts = pack_attachments(self.plan.graph.traits.attachments)
            return Artifact(self.manifest, code(), pool_code, weights, texts)

    def __str__(self) -> str:
        return codegen.assembly(self.module)


def emit(plan: Plan) -> Emitted:
    module, registers, checks = Module(plan.target), Registers(plan), Checks(plan.checks)
    table = CallTable(module, plan, registers)
    emit_entry(module, plan, registers=registers, table=table, checks=checks)
    return Emitted(plan, module, manifest_of(plan, checks))
