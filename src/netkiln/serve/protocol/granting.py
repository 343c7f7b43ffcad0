"""Carries out a client's wishes, before its request runs and after."""

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.base.dtypes import Array
from netkiln.serve.core import Core
from netkiln.serve.messages import Request, ServeError
from netkiln.serve.protocol.classification import Classifier
from netkiln.serve.protocol.tensors import brief, from_bytes, to_bytes
from netkiln.serve.protocol.wishes import Wishes


class Granting:
    """Making it reads the inputs that are in shared memory."""

    def __init__(self, core: Core, request: Request, wishes: Wishes) -> None:
        self._classify = Classifier(core, request, wishes.classes) if wishes.classes else None
        for name, (place, dtype, shape) in wishes.shared_inputs.items():
            with _naming("input", name):
                request.inputs[name] = from_bytes(core.regions.holding(place).read(place), dtype, shape)
        self._places = {}
        for name, place in wishes.shared_outputs.items():
            with _naming("output", name):
                self._places[name] = core.regions.holding(place), place

    @staticmethod
    def if_needed(core: Core, request: Request, wishes: Wishes) -> "Granting | None":
        return (
            Granting(core, request, wishes) if wishes.classes or wishes.shared_inputs or wishes.shared_outputs else None
        )

    def finish(self, outputs: dict[str, Array]) -> dict[str, Array]:
        for name, (region, place) in self._places.items():
            if name in outputs:
                with _naming("output", name):
                    region.write(place, to_bytes(outputs[name]))
        return self._classify(outputs) if self._classify else outputs


@contextmanager
def _naming(role: str, name: str) -> Iterator[None]:
    try:
        yield
    except ServeError as error:
        raise ServeError(f"{role} {brief(name)}: {error}", error.status) from None
