"""The compiler's five stages, in order. Each gives plain data that prints, as `netkiln inspect --graph` shows."""

from typing import TYPE_CHECKING

from netkiln.base.dtypes import FLOAT32, DType
from netkiln.base.lazy import cached_property
from netkiln.base.spinner import show_stage
from netkiln.compiler.fuse import fuse
from netkiln.compiler.lower import lower
from netkiln.compiler.plan import plan
from netkiln.compiler.select import select
from netkiln.formats.kiln import Artifact, Manifest
from netkiln.ir import Graph
from netkiln.ir.verifier import verify_interface
from netkiln.lang import Target
from netkiln.passes import optimise

if TYPE_CHECKING:
    from netkiln.compiler.emit import Emitted


class Build:
    """A graph on its way to an artifact."""

    def __init__(self, graph: Graph, target: Target, precision: DType = FLOAT32) -> None:
        verify_interface(graph)
        self.target = target
        show_stage("optimising the graph")
        self.optimised = optimise(graph, keeps_narrow=True)
        self.lowered = lower(self.optimised, target, precision)
        show_stage("choosing kernels")
        self.fused = fuse(self.lowered, target)
        self.selected = select(self.fused, target)
        self.planned = plan(self.selected, target)

    @cached_property
    def emitted(self) -> "Emitted":
        from netkiln.compiler.emit import emit  # which loads LLVM, and planning can do without

        show_stage("writing kernels")
        return emit(self.planned)

    def manifest(self) -> Manifest:
        return self.emitted.manifest

    def artifact(self) -> Artifact:
        return self.emitted.artifact()
