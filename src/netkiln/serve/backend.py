"""What the core and a back end need of each other. Everything here happens on the server's event loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from netkiln.serve.completion import complete
from netkiln.serve.messages import Request
from netkiln.serve.signature import Signature
from netkiln.serve.statistics import Statistics


class Instance(Protocol):
    """One copy of a model, which runs one batch at a time.

    One that makes calls has a `label`: see `waits`. One whose model may say that it is not ready has a `probe`.
    """

    @property
    def depth(self) -> int:
        """How many batches it may be handed before it has finished the first. 0 while it is down."""
        ...

    def execute(self, batch: list[Request], done: Callable[[int], None]) -> None:
        """Starts a batch, or lines it up, and returns at once.

        Calls `done(nanoseconds of computing)` exactly once, when it is free again, and gives each request a final
        response, whatever happens. A decoupled model may respond after `done`.
        """
        ...

    async def stop(self) -> None:
        """Called when every request has its final response, or the time for that has run out."""
        ...


@dataclass
class Setup:
    """A back end's `load` is given this. It returns the instances, or raises `Error`."""

    name: str
    version: int
    folder: Path  # the model's, which has the version's in it
    file: Path
    config: Any  # Triton's ModelConfig, as written. The back end may add to it, and must then call `complete`
    statistics: Statistics
    wake: Callable[[], None]  # to be called when an instance goes down or comes back
    signature: Signature | None = None  # a back end may refine it after `complete`
    may_join: bool = True  # whether `dynamic_batching` joins requests
    weights: str | None = None  # as for `nk.compile`
    task: str = ""  # of a model that is served as text: generate, embed or classify

    def complete(self) -> Signature:
        """Checks the configuration and fills in its defaults, instance groups included."""
        self.signature = self.signature or complete(self.config)
        return self.signature
