"""A model's inputs and outputs, and the checks of requests and responses against them. It can be pickled."""

from collections.abc import Callable
from contextlib import suppress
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
def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return len(shape) == len(wanted) and all(want in (size, -1) for size, want in zip(shape, wanted, strict=True))


def _recast(array: Array, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
    """The free sizes keep their order."""
    free = iter([size for size, declared in zip(array.shape, old, strict=True) if declared == -1])
    return array.reshape([next(free, 1) if size == -1 else size for size in new])


@dataclass(frozen=True)
class Signature:
    model: str
    max_batch_size: int
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    is_batch_guessed: bool = False  # nobody wrote `max_batch_size`, so it is no reason to refuse a request
    native: "Signature | None" = None  # a compiled model's own shapes, where completing its configuration hid them

    def admit(self, request: Request) -> None:
        """Checks a request, then sets its batch size, spells out its outputs and reshapes its inputs for the model."""
        try:
            self._admit(request)
        except ServeError:
            if self.native:
                with suppress(ServeError):
                    self.native.admit(request)
                    request.is_native = True
                    return
            raise

    def _admit(self, request: Request) -> None:
        """Leaves a request that it refuses as it was."""
        inputs, batch_size = request.inputs, 1
        if inputs.keys() != self.inputs.keys():
            self._check_names(request)
        for name, array in request.inputs.items():
            port = self.inputs[name]
            if array.dtype != port.dtype or not fits(array.shape, port.shape):
                raise ServeError(self._misfit("input", name, array, port, port.shape))
            if port.reshape == () and array.size != 1:
                raise ServeError(f"input '{name}' of model '{self.model}' is a scalar, so its batch size must be 1")
            if port.reshape is not None:
                inputs = {**inputs, name: _recast(array, port.shape, port.reshape)}
        if self.max_batch_size and inputs:
            sizes = set(map(len, request.inputs.values()))
            if len(sizes) > 1:
                raise ServeError(f"the inputs for model '{self.model}' have different batch sizes: {sorted(sizes)}")
            batch_size = sizes.pop()
            if batch_size < 1 or (batch_size > self.max_batch_size and not self.is_batch_guessed):
                limit = f"from 1 to {self.max_batch_size}"
                raise ServeError(f"the batch size is {batch_size}, but model '{self.model}' takes {limit}")
        for name in request.outputs:
            if name not in self.outputs:
                raise ServeError(f"model '{self.model}' has no output '{name}'; it has {', '.join(self.outputs)}")
        request.inputs, request.batch_size, request.outputs = inputs, batch_size, request.outputs or tuple(self.outputs)

    def of(self, request: Request) -> "Signature":
        """The one that admitted it."""
        return self.native if self.native and request.is_native else self

    def release(
        self, request: Request, outputs: dict[str, Array], warn: Callable[[str, str], None]
    ) -> dict[str, Array]:
        """The outputs that were asked for, as clients see them.

        One that contradicts the configuration passes, as in Triton. `warn` is given its name and the contradiction.
        """
        released, ports = {}, self.of(request).outputs
        for name in request.outputs:
            if (array := outputs.get(name)) is None:
                continue
            port = ports[name]
            shape = port.shape if port.reshape is None else port.reshape
            has_shape = fits(array.shape, shape)
            if array.dtype != port.dtype or not has_shape:
                warn(name, self._misfit("output", name, array, port, shape))
            if port.reshape is not None:
                with suppress(ValueError):  # it has too many elements or too few
                    array = _recast(array, shape, port.shape) if has_shape else array.reshape(port.shape)
            released[name] = array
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
