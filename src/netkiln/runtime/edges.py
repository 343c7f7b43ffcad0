"""Maps strings, dictionaries and sequences to the tensors of a model's code, and back."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from netkiln.base.dtypes import INT64, Array
from netkiln.base.errors import InputError
from netkiln.formats.edges import Edges, as_text, element_name
from netkiln.formats.kiln import TensorInfo
from netkiln.runtime.inputs import check_names

OBJECT = np.dtype(object)

Results = Mapping[str, Array]


class EdgeMapper:
    def __init__(self, text: str, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """`inputs` and `outputs` are those of the code. Its own are the caller's, with the dtype `object`."""
        edges = self._edges = Edges.parse(text)
        self._numbers = {string: number for number, string in enumerate(edges.strings)}
        self._strings = np.array(edges.strings, OBJECT)
        self._maps_inputs = bool(edges.string_inputs or edges.map_inputs)
        self._makers = [(name, self._maker(name)) for name in edges.outputs]
        inner = {each.name: each for each in outputs}
        self.inputs = tuple(map(self._shown_input, inputs))
        self.outputs = tuple(self._shown_output(name, inner) for name in edges.outputs)

    def _shown_input(self, inner: TensorInfo) -> TensorInfo:
        if inner.name in self._edges.map_inputs:
            return inner._replace(dtype=OBJECT, shape=inner.shape[:1])
        return inner._replace(dtype=OBJECT) if inner.name in self._edges.string_inputs else inner

    def _shown_output(self, name: str, inner: Mapping[str, TensorInfo]) -> TensorInfo:
        if name in self._edges.sequence_outputs:
            return TensorInfo(name, OBJECT, (self._edges.sequence_outputs[name] or 0,))
        if name in self._edges.map_outputs:
            return TensorInfo(name, OBJECT, inner[name].shape[:-1] or (1,))
        return inner[name]._replace(dtype=OBJECT) if name in self._edges.string_outputs else inner[name]

    def run(self, run: Callable[..., Results], inputs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        others: dict[str, int] = {}
        results = run(self.numbered(inputs, others) if self._maps_inputs else inputs, **options)
        strings = np.concatenate([self._strings, np.array(list(others), OBJECT)]) if others else self._strings
        return {name: make(results, strings) if make else results[name] for name, make in self._makers}

    def numbered(self, inputs: Mapping[str, Any], others: dict[str, int]) -> dict[str, Any]:
        """The code's inputs. `others` gets the strings that the model does not know, numbered after its own."""
        check_names(self.inputs, inputs)
        own = dict(inputs)
        for name in filter(own.__contains__, self._edges.string_inputs):
            own[name] = self._numbered(name, np.asarray(own[name], OBJECT), others)
        for name, keys in self._edges.map_inputs.items():
            rows = np.asarray(own[name], OBJECT).reshape(-1)
            if not all(isinstance(row, Mapping) for row in rows):
                raise InputError(f"input '{name}' must be a dict, or a list of them")
            own[name] = [[row.get(key, 0) for key in keys] for row in rows]
        return own

    def _numbered(self, name: str, strings: Array, others: dict[str, int]) -> Array:
        known = self._numbers

        def number(string: object) -> int:
            if not isinstance(string, str | bytes):
                raise InputError(f"input '{name}' must hold strings, not {type(string).__name__}")
            text = string if isinstance(string, str) else as_text(string)
            return known[text] if text in known else others.setdefault(text, len(known) + len(others))

        return np.fromiter(map(number, strings.flat), INT64, strings.size).reshape(strings.shape)

    def _maker(self, name: str) -> Callable[[Results, Array], Any] | None:
        """What makes an output of the code's results and all the strings, unless it is one of them as it is."""
        edges = self._edges

        def tensor(inner: str, results: Results, strings: Array) -> Array:
            return np.asarray(strings[results[inner]], OBJECT) if name in edges.string_outputs else results[inner]

        if name in edges.map_outputs:
            return _dictionaries(name, edges.map_outputs[name])
        if name not in edges.sequence_outputs:
            return partial(tensor, name) if name in edges.string_outputs else None
        if (length := edges.sequence_outputs[name]) is None:
            return lambda results, strings: None
        return lambda results, strings: [tensor(element_name(name, n), results, strings) for n in range(length)]


def _dictionaries(name: str, keys: list[Any]) -> Callable[[Results, Array], list[dict[Any, float]]]:
    """Each in the order of its keys, as ONNX Runtime's are."""
    in_order = sorted(keys)
    columns = None if in_order == keys else sorted(range(len(keys)), key=keys.__getitem__)

    def make(results: Results, strings: Array) -> list[dict[Any, float]]:
        scores = results[name]
        if scores.shape[-1:] != (len(keys),):
            raise InputError(f"output '{name}' has {len(keys)} labels for scores of shape {scores.shape}")
        scores = scores if scores.ndim == 2 else scores.reshape(-1, len(keys))
        return [dict(zip(in_order, row)) for row in (scores[:, columns] if columns else scores).tolist()]  # noqa: B905

    return make
