"""`nk.compile`."""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from netkiln.api import cache as compile_cache
from netkiln.api.model import CompiledModel, Model, thread_count
from netkiln.api.on_demand import OnDemandModel
from netkiln.api.sources import ModelSource, OnnxSource, Request, Shapes, Source, open_source
from netkiln.base.dtypes import DType, as_dtype
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.base.limits import MAX_SIZE
from netkiln.base.pages import release_free_memory
from netkiln.compiler import Build
from netkiln.formats.kiln import Artifact
from netkiln.frontends.deferred import Undecided
from netkiln.lang import targets
from netkiln.lang.target import Target

_WORTH_COLLECTING = 4 * 2**20  # bytes of weights. In a large process a collection takes a tenth of a second


def compile(
    model: ModelSource,
    *,
    target: str | Target = "host",
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "float32",
    outputs: Sequence[str] | None = None,
    cache: bool = True,
) -> Model:
    """Compiles an `.onnx` or `.pt2` file, an `onnx.ModelProto`, an `ExportedProgram` or an `nk.Graph` to native code.

    A file may be on the Hugging Face Hub, as in "hf://owner/repo/model.onnx".

    `shapes` gives inputs' shapes by name: a number fixes a size, and a string leaves it free under that name.
    `threads` caps each call; the default is one for each core that the process may use. The `precision` "bfloat16"
    lets products with weights round their operands. `outputs` picks any named values of the model in place of its
    own outputs. With `cache`, an equal compilation is read from disk.
    """
    cpu, request = target_for(target, precision), make_request(shapes, outputs)
    threads, source = thread_count(threads), open_source(model)
    build = partial(_build, source, cpu, as_dtype(precision), threads, cache)
    try:
        return build(request)
    except Undecided as undecided:
        if target != "host" or not isinstance(source, OnnxSource):
            raise Undecided(f"{undecided}. Such a model compiles only for the target 'host', as it runs.") from None
        return OnDemandModel(source, request, undecided, build)


def target_for(target: str | Target, precision: str) -> Target:
    if precision not in ("float32", "bfloat16"):
        raise UnsupportedError(f"the precision {precision!r} is not supported; 'float32' and 'bfloat16' are")
    cpu = targets.resolve(target)
    return targets.with_bfloat16(cpu) if precision == "bfloat16" else cpu


def _build(
    source: Source, target: Target, precision: DType, threads: int, use_cache: bool, request: Request
) -> CompiledModel:
    key = None
    if use_cache and compile_cache.capacity() and source.digest:
        key = compile_cache.key(source.digest, target, precision.name, request.ingredients())

    def build() -> Artifact:
        artifact = Build(source.graph(request), target, precision).artifact()
        if artifact.weights.nbytes >= _WORTH_COLLECTING:
            release_free_memory()  # a graph's nodes and values are cycles, and hold every stage's weights
        return artifact

    return CompiledModel(compile_cache.fetch_or_build(key, build), threads)


def make_request(shapes: Shapes | None, outputs: Sequence[str] | None = None) -> Request:
    if shapes is not None and not (isinstance(shapes, Mapping) and _are_names(shapes)):
        raise InputError("shapes must be a dict from input names to shapes, such as {'x': ('batch', 3, 224, 224)}")
    if outputs is not None and not (_are_names(outputs) and len(outputs)):
        raise InputError(f"outputs must be a list of one or more names, not {outputs!r}")
    checked = {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items()}
    return Request(checked, None if outputs is None else tuple(outputs))


def _are_names(names: object) -> bool:
    return isinstance(names, Collection) and not isinstance(names, str) and all(isinstance(n, str) for n in names)


def _checked_shape(name: str, shape: Sequence[int | str]) -> tuple[int | str, ...]:
    try:
        sizes = tuple(size if isinstance(size, str) else operator.index(size) for size in shape)
        if not isinstance(shape, str) and all(
            size if isinstance(size, str) else 0 <= size <= MAX_SIZE for size in sizes
        ):
            return sizes
    except TypeError:
        pass
    raise InputError(f"the shape of '{name}' must be sizes or names, such as ('batch', 128), not {shape!r}")
