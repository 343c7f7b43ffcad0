"""Maps strings, dictionaries and sequences to the tensors of a model's code, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.base.dtypes import INT64, Array
from netkiln.base.errors import InputError
from netkiln.formats.edges import Edges, as_text, element_name
from netkiln.formats.kiln import TensorInfo
from netkiln.runtime.inputs import check_names

OBJECT = np.dtype(object)


class EdgeMapper:
    def __init__(self, text: str, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """`inputs` and `outputs` are those of the code. Its own are the caller's, with the dtype `object`."""
        edges = self._edges = Edges.parse(text)
        self._numbers = {string: number for number, string in enumerate(edges.strings)}
        self._strings = np.array(edges.strings, OBJECT)
        # ONNX Runtime's dictionaries are in the order of their keys.
        self._sorted_keys = {
            name: (np.argsort(np.array(keys, OBJECT), kind="stable"), sorted(keys))
            for name, keys in edges.map_outputs.items()
        }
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

    def run(self, run: Callable[[dict[str, Any]], Mapping[str, Array]], inputs: Mapping[str, Any]) -> dict[str, Any]:
        others: dict[str, int] = {}
        results = run(self.numbered(inputs, others))
        strings = np.concatenate([self._strings, np.array(list(others), OBJECT)]) if others else self._strings
        return {name: self._output(name, results, strings) for name in self._edges.outputs}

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

    def _output(self, name: str, results: Mapping[str, Array], strings: Array) -> Any:
        edges = self._edges

        def tensor(inner: str) -> Array:
            return np.asarray(strings[results[inner]], OBJECT) if name in edges.string_outputs else results[inner]

        if name in edges.sequence_outputs:
            length = edges.sequence_outputs[name]
            return None if length is None else [tensor(element_name(name, n)) for n in range(length)]
        if (keys := edges.map_outputs.get(name)) is None:
            return tensor(name)
        if results[name].shape[-1:] != (len(keys),):
            raise InputError(f"output '{name}' has {len(keys)} labels for scores of shape {results[name].shape}")
        columns, keys = self._sorted_keys[name]
        return [dict(zip(keys, row, strict=False)) for row in results[name].reshape(-1, len(keys))[:, columns].tolist()]
