"""A model's inputs and outputs, and the checks of requests and responses against them. It can be pickled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from netkiln.base.dtypes import Array, DType
from netkiln.serve.messages import Request, ServeError, datatype_of


@dataclass(frozen=True)
class Port:
    """`shape` is as clients see it: -1 is any size, and the batch comes first if the model batches."""

    dtype: DType
    shape: tuple[int, ...]
    optional: bool = False
    reshape: tuple[int, ...] | None = None  # as the model sees it, if that differs


@lru_cache(maxsize=1024)
def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all(want in (size, -1) for size, want in zip(shape, wanted, strict=True))


def _recast(array: Array, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
    """The free sizes keep their order."""
    free = iter([size for size, declared in zip(array.shape, old, strict=True) if declared == -1])
    return array.reshape([next(free) if size == -1 else size for size in new])


@dataclass(frozen=True)
class Signature:
    model: str
    max_batch_size: int
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def admit(self, request: Request) -> None:
        """Checks a request, then sets its batch size, spells out its outputs and reshapes its inputs for the model."""
        inputs = request.inputs
        if inputs.keys() != self.inputs.keys():
            self._check_names(request)
        for name, array in inputs.items():
            port = self.inputs[name]
            if array.dtype != port.dtype or not _fits(array.shape, port.shape):
                raise ServeError(self._misfit("input", name, array, port, port.shape))
            if port.reshape is not None:
                inputs[name] = _recast(array, port.shape, port.reshape)
        if self.max_batch_size and inputs:
            sizes = set(map(len, inputs.values()))
            if len(sizes) > 1:
                raise ServeError(f"the inputs for model '{self.model}' have different batch sizes: {sorted(sizes)}")
            request.batch_size = sizes.pop()
            if not 1 <= request.batch_size <= self.max_batch_size:
                limit = f"from 1 to {self.max_batch_size}"
                raise ServeError(f"the batch size is {request.batch_size}, but model '{self.model}' takes {limit}")
        for name in request.outputs:
            if name not in self.outputs:
                raise ServeError(f"model '{self.model}' has no output '{name}'; it has {', '.join(self.outputs)}")
        request.outputs = request.outputs or tuple(self.outputs)

    def release(
        self, request: Request, outputs: dict[str, Array], warn: Callable[[str, str], None]
    ) -> dict[str, Array]:
        """The outputs that were asked for, as clients see them.

        One that contradicts the configuration passes, as in Triton. `warn` is given its name and the contradiction.
        """
        released = {}
        for name in request.outputs:
            if (array := outputs.get(name)) is None:
                continue
            port = self.outputs[name]
            shape = port.shape if port.reshape is None else port.reshape
            fits = _fits(array.shape, shape)
            if array.dtype != port.dtype or not fits:
                warn(name, self._misfit("output", name, array, port, shape))
            released[name] = _recast(array, shape, port.shape) if fits and port.reshape is not None else array
        return released

    def _check_names(self, request: Request) -> None:
        if unknown := request.inputs.keys() - self.inputs.keys():
            raise ServeError(f"model '{self.model}' has no input '{min(unknown)}'; it has {', '.join(self.inputs)}")
        for name, port in self.inputs.items():
            if name not in request.inputs and not port.optional:
                raise ServeError(f"input '{name}' for model '{self.model}' is missing")

    def _misfit(self, role: str, name: str, array: Array, port: Port, shape: tuple[int, ...]) -> str:
        subject = f"{role} '{name}' of model '{self.model}'"
        if array.dtype == port.dtype:
            return f"{subject} has shape {list(array.shape)}, but its configuration says {list(shape)}"
        try:
            given = datatype_of(array.dtype)
        except ServeError:
            given = str(array.dtype)
        return f"{subject} has datatype {given}, but its configuration says {datatype_of(port.dtype)}"
