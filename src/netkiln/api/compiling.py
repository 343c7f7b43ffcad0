"""`nk.compile`."""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from netkiln.api import cache as compile_cache
from netkiln.api.containers import ContainerModel
from netkiln.api.model import CompiledModel, Model, thread_count
from netkiln.api.on_demand import OnDemandModel
from netkiln.api.sources import ModelSource, OnnxSource, Request, Shapes, Source, graph_of, open_source
from netkiln.base.dtypes import FLOAT32, DType, as_dtype
from netkiln.base.errors import InputError, UnsupportedError
from netkiln.base.limits import MAX_SIZE
from netkiln.base.pages import collecting_rarely, release_free_memory
from netkiln.compiler import Build
from netkiln.formats.kiln import Artifact
from netkiln.frontends.deferred import Undecided
from netkiln.frontends.onnx.containers import container_inputs
from netkiln.lang import targets
from netkiln.lang.target import Target
from netkiln.passes.block_quantize import bits_of

_WORTH_COLLECTING = 4 * 2**20  # bytes of weights. In a large process a collection takes a tenth of a second


def compile(
    model: ModelSource,
    *,
    target: str | Target = "host",
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "float32",
    outputs: Sequence[str] | None = None,
    weights: str | None = None,
    state: str | Mapping[str, str] | None = None,
    cache: bool = True,
) -> Model:
    """Compiles an `.onnx` or `.pt2` file, an `onnx.ModelProto`, an `ExportedProgram` or an `nk.Graph` to native code.

    A file may be on the Hugging Face Hub, as in "hf://owner/repo/model.onnx". A `transformers` checkpoint is
    "hf://owner/repo", or its folder.

    `shapes` gives inputs' shapes by name: a number fixes a size, and a string leaves it free under that name.
    `threads` caps each call; the default is one for each core that the process may use. The `precision` "bfloat16"
    lets products with weights round their operands. `outputs` picks any named values of the model in place of its
    own outputs. `weights` quantizes them to "int4" or "int8", in blocks. `state` maps inputs to the outputs that
    feed them in a session, or is "auto" to pair the usual names. With `cache`, an equal compilation is read from disk.
    """
    cpu, request = target_for(target, precision), make_request(shapes, outputs, weights=weights, state=state)
    threads, source = thread_count(threads), open_source(model)
    return _compile(source, (cpu, as_dtype(precision), threads, cache), request, is_for_host=target == "host")


def compile_onnx(source: OnnxSource, threads: int | None) -> Model:
    """With all the defaults."""
    return _compile(source, (targets.host(), FLOAT32, thread_count(threads), True), Request(), is_for_host=True)


def _compile(source: Source, options: tuple[Target, DType, int, bool], request: Request, is_for_host: bool) -> Model:
    if is_for_host and isinstance(source, OnnxSource) and container_inputs(source.proto):
        build = partial(_compile, options=options, request=request, is_for_host=True)
        return ContainerModel(source.whole(), request.outputs, build)
    try:
        return _build(source, *options, request)
    except Undecided as undecided:
        if request.state is not None:
            raise Undecided(f"{undecided}. A model with state needs that at compile time: give `shapes`.") from None
        if not is_for_host or not isinstance(source, OnnxSource):
            raise Undecided(f"{undecided}. Such a model compiles only for the target 'host', as it runs.") from None
        source = source.whole()
        return OnDemandModel(source, request, undecided, partial(_build, source, *options))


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
        with collecting_rarely():
            artifact = Build(graph_of(source, request), target, precision).artifact()
        if artifact.weights.nbytes >= _WORTH_COLLECTING:
            release_free_memory()  # a graph's nodes and values are cycles, and hold every stage's weights
        return artifact

    return CompiledModel(compile_cache.fetch_or_build(key, build), threads)


def make_request(
    shapes: Shapes | None,
    outputs: Sequence[str] | None = None,
    *,
    weights: str | None = None,
    state: str | Mapping[str, str] | None = None,
) -> Request:
    is_mapping = isinstance(state, Mapping) and _are_names(state) and _are_names(state.values())
    if state is not None and not is_mapping and not (isinstance(state, str) and state == "auto"):
        raise InputError(f"state must be 'auto' or a dict such as {{'past': 'present'}}, not {state!r}")
    if shapes is not None and not (isinstance(shapes, Mapping) and _are_names(shapes)):
        raise InputError("shapes must be a dict from input names to shapes, such as {'x': ('batch', 3, 224, 224)}")
    if outputs is not None and not (_are_names(outputs) and len(outputs)):
        raise InputError(f"outputs must be a list of one or more names, not {outputs!r}")
    checked = {name: _checked_shape(name, shape) for name, shape in (shapes or {}).items()}
    return Request(
        checked,
        None if outputs is None else tuple(outputs),
        bits=None if weights is None else bits_of(weights),
        state=state,
    )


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
