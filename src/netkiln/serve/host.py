"""What the modules below `Core` may ask of it."""

from collections.abc import Callable, Mapping
from typing import Protocol

from netkiln.serve.catalog import Catalog
from netkiln.serve.custom_metrics import CustomMetrics
from netkiln.serve.logs import LogSettings
from netkiln.serve.messages import Request, Response
from netkiln.serve.options import Options
from netkiln.serve.response_cache import ResponseCache
from netkiln.serve.served import ServedModel


class Router(Protocol):
    """Takes a request to its model. An ensemble needs no more."""

    catalog: Catalog

    def route(self, request: Request) -> ServedModel: ...

    def submit(self, request: Request, respond: Callable[[Response], None], is_stream: bool) -> None: ...


class ModelControl(Protocol):
    async def load(self, name: str, config_json: str | None, files: Mapping[str, bytes] | None) -> None: ...

    async def unload(self, name: str, dependents: bool) -> None: ...


class Host(Router, Protocol):
    """A Python model may also load others, and keep metrics."""

    options: Options
    custom_metrics: CustomMetrics
    log_settings: LogSettings
    response_cache: ResponseCache | None

    @property
    def control(self) -> ModelControl: ...
