"""The response cache: the latest answers of the models that ask for it, within one limit."""

import hashlib
from collections import OrderedDict

import numpy as np

from netkiln.serve.memory import size_of
from netkiln.serve.messages import Request, Response
from netkiln.serve.protocol.tensors import to_bytes

_ENTRY_BYTES, _TENSOR_BYTES = 512, 256  # Python's own


class ResponseCache:
    def __init__(self, limit: int) -> None:
        self._limit, self._nbytes = limit, 0
        self._entries: OrderedDict[bytes, tuple[Response, int]] = OrderedDict()  # the least recently used first
        self.epoch = 0  # it grows whenever a model is loaded or unloaded

    def start_epoch(self) -> None:
        self.epoch += 1

    @staticmethod
    def key(model: object, request: Request) -> bytes:
        """Unlike Triton's, it covers the parameters and the outputs asked for, since an answer may depend on them."""
        inputs = sorted(request.inputs.items())
        shapes = [(name, str(array.dtype), array.shape) for name, array in inputs]
        digest = hashlib.sha256(repr((model, shapes, request.outputs, sorted(request.parameters.items()))).encode())
        for _, array in inputs:
            digest.update(to_bytes(array))
        return digest.digest()

    def find(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        found, _ = self._entries[key]
        return Response(dict(found.outputs), parameters=dict(found.parameters))

    def store(self, key: bytes, response: Response) -> None:
        tensors = sum(_TENSOR_BYTES + size_of(array) for array in response.outputs.values())
        nbytes = _ENTRY_BYTES + tensors + len(str(response.parameters))
        if nbytes > self._limit or key in self._entries:
            return
        outputs = {name: np.array(array) for name, array in response.outputs.items()}  # a view would keep its batch
        self._entries[key] = Response(outputs, parameters=dict(response.parameters)), nbytes
        self._nbytes += nbytes
        while self._nbytes > self._limit:
            self._nbytes -= self._entries.popitem(last=False)[1][1]
