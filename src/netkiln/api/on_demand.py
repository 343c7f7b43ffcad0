"""Models whose structure depends on their inputs: an axis given as a tensor, say, or a rank that is not stated."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from netkiln.api.model import CompiledModel, Model
from netkiln.api.sources import OnnxSource, Request, Shapes
from netkiln.base.dtypes import Array
from netkiln.base.errors import UnsupportedError
from netkiln.base.files import PathLike
from netkiln.formats.kiln import TensorInfo
from netkiln.frontends.deferred import Undecided
from netkiln.frontends.onnx.signature import declarations, default_of
from netkiln.runtime.inputs import as_native, check_names

MOST_VARIANTS = 16


class OnDemandModel(Model):
    """Compiles for each value or shape that matters when it first comes, and keeps the latest variants."""

    def __init__(
        self, source: OnnxSource, request: Request, undecided: Undecided, build: Callable[[Request], CompiledModel]
    ) -> None:
        self._source, self._request, self._build = source, request, build
        self._reason, self._values, self._shapes = str(undecided), undecided.values, undecided.shapes
        self._variants: OrderedDict[Hashable, CompiledModel] = OrderedDict()
        self._lock = threading.Lock()
        _models.add(self)
        inputs, _ = declarations(source.proto)
        self._inputs = tuple(TensorInfo(n, dtype, tuple(request.shapes.get(n, s)), o) for n, dtype, s, o in inputs)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """As the model declares them."""
        declared = {each[0]: TensorInfo(*each) for each in declarations(self._source.proto)[1]}
        wanted = self._request.outputs or [info.name for info in self._source.proto.graph.output]
        if not declared.keys() >= set(wanted):
            raise UnsupportedError(f"only a run can tell the outputs' types: {self._reason}")
        return tuple(declared[name] for name in wanted)

    def _compiled_for(self, inputs: Mapping[str, Any]) -> CompiledModel:
        check_names(self._inputs, inputs)
        arrays = {each.name: as_native(each, inputs[each.name]) for each in self._inputs if each.name in inputs}
        with self._lock:
            return self._variant_for(arrays)

    def save(self, path: PathLike) -> None:
        raise UnsupportedError(f"this model compiles as it runs, so it cannot be saved: {self._reason}")

    def _callee(self) -> NoReturn:
        raise UnsupportedError(f"this model compiles as it runs, so it has no sessions: {self._reason}")

    def request_for(self, arrays: Mapping[str, Array]) -> Request:
        """What to compile for these inputs, as far as the runs so far have shown."""
        source = self._source

        def given(name: str) -> Array:
            return arrays[name] if name in arrays else default_of(source.proto, source.folder, name)

        fixed = {name: given(name).shape for name in self._shapes}
        shapes = {**self._at_odds_with(fixed, arrays), **self._request.shapes, **fixed}
        return replace(self._request, shapes=shapes, values={name: given(name) for name in self._values})

    def _at_odds_with(self, fixed: Mapping[str, tuple[int, ...]], arrays: Mapping[str, Array]) -> Shapes:
        """Fixing a size fixes it wherever its name is, so an input that has another size there must be fixed too."""
        declared = {each.name: each.shape for each in self._inputs}
        sizes = {a: b for name in fixed for a, b in zip(declared[name], fixed[name], strict=False) if a != "?"}
        return {
            name: array.shape
            for name, array in arrays.items()
            if any(sizes.get(a, b) != b for a, b in zip(declared[name], array.shape, strict=False))
        }

    def _variant_for(self, arrays: Mapping[str, Array]) -> CompiledModel:
        while True:
            request = self.request_for(arrays)
            key = repr(request.ingredients())
            try:
                self._variants[key] = self._variants.get(key) or self._build(request)
            except Undecided as more:
                if more.values <= self._values and more.shapes <= self._shapes:
                    raise
                self._values, self._shapes = self._values | more.values, self._shapes | more.shapes
                continue
            self._variants.move_to_end(key)
            if len(self._variants) > MOST_VARIANTS:
                self._variants.popitem(last=False)
            return self._variants[key]


_models = weakref.WeakSet[OnDemandModel]()


def _after_fork() -> None:
    """A thread that was compiling does not exist in the child, and would never release its lock."""
    for model in _models:
        model._lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
