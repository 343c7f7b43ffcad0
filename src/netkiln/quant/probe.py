"""Runs the float model on samples, and shows the tensors that its layers read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netkiln.api.compiling import compile
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.ir import Graph, Value
from netkiln.runtime.inputs import check_inputs

Inputs: TypeAlias = Mapping[str, Any]
Samples: TypeAlias = Iterable[Inputs | tuple[str, Inputs] | str]


class Sample(NamedTuple):
    label: str
    inputs: Any  # as it was given, and `Inputs` once it is checked


def labelled(samples: Samples) -> Iterator[Sample]:
    if isinstance(samples, Mapping | str | bytes | np.ndarray) or not _is_iterable(samples):
        raise InputError(
            f"samples must be an iterable of input dicts, such as [{{'x': x}}], not {type(samples).__name__}"
        )
    for position, sample in enumerate(samples):
        label = None
        if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Mapping):
            label, sample = sample
        yield Sample(f"sample {position}" if label is None else f"sample '{label}'", sample)


def _is_iterable(samples: object) -> bool:
    return hasattr(samples, "__iter__") or hasattr(samples, "__getitem__")


class Probe:
    def __init__(self, graph: Graph, watched: Sequence[Value]) -> None:
        self._watched = {f"watched {position}": value for position, value in enumerate(watched)}
        self._outputs = {f"output {name}": name for name in graph.outputs}
        results = {key: graph.outputs[name] for key, name in self._outputs.items()}
        self._model = compile(graph.with_outputs({**self._watched, **results}))

    def checked(self, sample: Sample) -> Sample:
        """A copy, because a generator may fill the same arrays again."""
        try:
            arrays = check_inputs(self._model.inputs, sample.inputs)
        except InputError as error:
            raise InputError(f"{sample.label}: {error}") from None
        for name, array in arrays.items():
            if (array != array).any():
                raise InputError(f"{sample.label}: input '{name}' contains NaN")
        return Sample(sample.label, {name: array.copy() for name, array in arrays.items()})

    def watch(self, sample: Sample) -> Iterator[tuple[Value, Array]]:
        """Each watched tensor that is not empty, as rows of channels."""
        results = self._run(sample)
        for key, value in self._watched.items():
            array = results.pop(key)
            if not np.isfinite(array).all():
                where = value.name or value.node.origin or value.op.name
                raise InputError(f"{sample.label}: the float model has NaN or infinity in {where}")
            if array.size:
                yield value, array.reshape(-1, array.shape[-1])

    def outputs(self, sample: Sample) -> dict[str, Array]:
        results = self._run(sample)
        return {name: results[key] for key, name in self._outputs.items()}

    def _run(self, sample: Sample) -> dict[str, Array]:
        try:
            return self._model.run(sample.inputs)
        except InputError as error:
            raise InputError(f"{sample.label}: {error}") from None
