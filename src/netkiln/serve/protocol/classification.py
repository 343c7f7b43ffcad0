"""The classification extension: an output's largest values, as `value:index` or `value:index:label`."""

import math

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.serve.core import Core
from netkiln.serve.memory import require_memory
from netkiln.serve.messages import Request, ServeError, datatype_of

_SORTING_BYTES = 32  # for each score: as a double, negated, its index, and the sort's own
_CLASS_BYTES = 256  # for each class, as Python's objects


class Classifier:
    """Made before the request runs, since the model may be gone by the time that it has answered."""

    def __init__(self, core: Core, request: Request, counts: dict[str, int]) -> None:
        model = core.catalog.find(request.model, request.version)
        self._counts, self._labels, self._signature, self._request = counts, model.labels, model.signature, request

    def __call__(self, outputs: dict[str, Array]) -> dict[str, Array]:
        return {name: self._classify(name, array) if name in self._counts else array for name, array in outputs.items()}

    def _classify(self, name: str, array: Array) -> Array:
        if array.dtype.kind in "bO":
            raise ServeError(f"output '{name}' is {datatype_of(array.dtype)}, and classification needs numbers")
        is_batched = self._signature.of(self._request).max_batch_size > 0 and array.ndim > 0
        rows = array if is_batched else array[None]
        scores = math.prod(rows.shape[1:])
        require_memory(_SORTING_BYTES * scores + _CLASS_BYTES * len(rows) * min(self._counts[name], scores))
        classes = np.array([top_classes(row, self._counts[name], self._labels.get(name, [])) for row in rows], object)
        return classes if is_batched else classes[0, ...]


def top_classes(scores: Array, count: int, labels: list[str]) -> list[bytes]:
    """Of equal scores the first wins, and NaN comes last."""
    is_integer = scores.dtype.kind in "iu"
    flat: Array = scores.ravel() if is_integer else scores.ravel().astype(np.float64)
    best = np.argsort(~flat if is_integer else -flat, kind="stable")[: min(count, flat.size)]
    classes = []
    for index, score in zip(best.tolist(), flat[best].tolist(), strict=True):
        text = f"{score}:{index}" if is_integer else f"{score:f}:{index}"
        classes.append((f"{text}:{labels[index]}" if index < len(labels) and labels[index] else text).encode())
    return classes
