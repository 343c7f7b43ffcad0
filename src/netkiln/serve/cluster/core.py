"""The core of one replica among many. It refuses what would need two requests to reach the same replica."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from netkiln.base.errors import ModelError
from netkiln.serve.control import Control
from netkiln.serve.core import Core
from netkiln.serve.logs import LogSettings
from netkiln.serve.messages import Request, Response, ServeError, Status
from netkiln.serve.options import Options

log = logging.getLogger("netkiln.serve")

NO_CONTROL = (
    "on a cluster, models cannot be loaded or unloaded by request, since only one replica would hear of it. "
    "Change the repository and deploy again, or use model_control_mode=poll; load_model picks the models to serve"
)
_NO_SEQUENCES = (
    "on a cluster, a sequence must start and end in one request, since the next may reach another replica. "
    "Send the state as an input, or serve this model with `netkiln serve`"
)


class ReplicaCore(Core):
    def __init__(self, options: Options) -> None:
        super().__init__(options, _FixedLogSettings())
        self.control = _FixedControl(self, options)

    async def start(self) -> None:
        """Loads every model or none, so that all replicas serve the same ones."""
        try:
            await super().start()
            if self.failures:
                reasons = "; ".join(f"'{name}': {reason}" for name, reason in self.failures.items())
                raise ModelError(f"a replica needs all its models, and these did not load: {reasons}")
        except BaseException:
            await self.stop()
            raise
        for model in self.catalog.models():
            if model.config.HasField("sequence_batching"):
                log.warning("model '%s' takes sequences, but %s", model.name, _NO_SEQUENCES)

    def submit(self, request: Request, respond: Callable[[Response], None], is_stream: bool = True) -> None:
        # A model's own calls stay in its replica.
        if request.sequence_id and not request.callers and not (request.sequence_start and request.sequence_end):
            raise ServeError(_NO_SEQUENCES, Status.UNSUPPORTED)
        super().submit(request, respond, is_stream)


class _FixedLogSettings(LogSettings):
    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        if changes:
            raise ServeError("on a cluster, the log is Ray's; set its logging_config", Status.UNSUPPORTED)
        return self.values


class _FixedControl(Control):
    async def load(self, name: str, config_json: str | None = None, files: Mapping[str, bytes] | None = None) -> None:
        raise ServeError(NO_CONTROL, Status.UNSUPPORTED)

    async def unload(self, name: str, dependents: bool = False) -> None:
        raise ServeError(NO_CONTROL, Status.UNSUPPORTED)
