"""Which requests are traced: Triton's `--trace-config` and its trace extension."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from netkiln.base.extras import missing_extra
from netkiln.serve.messages import Request, ServeError, Status
from netkiln.serve.protocol.tensors import brief

if TYPE_CHECKING:
    from netkiln.serve.spans import Spans

log = logging.getLogger("netkiln.serve")

_EXTRA = [f"opentelemetry{part}" for part in ("", ".sdk", ".exporter", ".exporter.otlp", ".exporter.otlp.proto")]
_EXTRA.append("opentelemetry.exporter.otlp.proto.http")  # each parent comes first, or `find_spec` would raise
_DEFAULTS: dict[str, Any] = {"trace_level": ["OFF"], "trace_rate": "1000", "trace_count": "-1"}
_NUMBERS = {"trace_rate": r"\d{1,10}", "trace_count": r"-1|\d{1,10}"}
_EXPORTING = ("url", "resource", "bsp_max_queue_size", "bsp_schedule_delay", "bsp_max_export_batch_size")
_NOT_EXPORTING = "tracing needs the server to be started with --trace-config mode=opentelemetry"


class Tracing:
    def __init__(self, config: Sequence[str] = ()) -> None:
        """`config` has the values of the flag."""
        self._settings: dict[str, dict[str, Any]] = {"": dict(_DEFAULTS)}  # by model, over the server's own
        self._seen: Counter[str] = Counter()
        self._exporting: dict[str, str] = {}
        self.spans: Spans | None = None
        self.is_exporting = "mode=opentelemetry" in config
        if self.is_exporting and not all(find_spec(name) for name in _EXTRA):
            self.is_exporting = False
            log.warning("nothing is traced: %s", missing_extra("tracing", "tracing"))
        if self.is_exporting:
            self._start(config)

    def _start(self, config: Sequence[str]) -> None:
        exporting: list[tuple[str, str]] = []
        for text in config:
            name, _, value = text.partition("=")
            if name.removeprefix("opentelemetry,") in _EXPORTING:
                exporting.append((name.removeprefix("opentelemetry,"), value))
            elif f"trace_{name}" in _DEFAULTS and value.upper() != "TENSORS":
                self.update("", {f"trace_{name}": value})
            elif name != "mode":
                log.warning("--trace-config %s has no effect here", text)
        from netkiln.serve.spans import Spans

        self.spans, self._exporting = Spans(exporting), dict(exporting)

    def settings(self, model: str = "") -> dict[str, Any]:
        mode = "opentelemetry" if self.is_exporting else "triton"
        return {**self._settings[""], **self._settings.get(model, {}), "trace_mode": mode, **self._exporting}

    def update(self, model: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """None takes a model's setting back to the server's."""
        checked = {name: self._checked(name, value) for name, value in changes.items()}
        own = self._settings.setdefault(model, {})
        for name, value in checked.items():
            if value is not None:
                own[name] = value
            elif model:
                own.pop(name, None)
        return self.settings(model)

    def _checked(self, name: str, given: Any) -> Any:
        if name in ("trace_file", "log_frequency"):
            raise ServeError(f"{name} is not supported: traces go only to OpenTelemetry", Status.UNSUPPORTED)
        if name not in _DEFAULTS:
            raise ServeError(f"there is no trace setting {brief(name)}; there are {', '.join(_DEFAULTS)}")
        if given is None or given == []:
            return None
        values = [str(each) for each in (given if isinstance(given, list) else [given])]
        if name != "trace_level":
            if len(values) > 1 or not re.fullmatch(_NUMBERS[name], values[0], re.ASCII):
                raise ServeError(f"{name} must be a whole number, not {brief(values[0])}")
            return str(int(values[0]))
        if (levels := [each.upper() for each in values]) not in (["OFF"], ["TIMESTAMPS"]):
            raise ServeError(f"trace_level is OFF or TIMESTAMPS, not {brief(', '.join(values))}")
        if levels != ["OFF"] and not self.is_exporting:
            raise ServeError(_NOT_EXPORTING, Status.UNSUPPORTED)
        return levels

    def samples(self, request: Request) -> bool:
        """One that brings its caller's context is traced whatever the rate and the count."""
        settings = self.settings(request.model)
        if settings["trace_level"] == ["OFF"]:
            return False
        if request.trace:
            return True
        owner = request.model if self._settings.get(request.model) else ""
        self._seen[owner] += 1
        rate, count = int(settings["trace_rate"]), int(settings["trace_count"])
        if not rate or not count or self._seen[owner] % rate:
            return False
        if count > 0:
            self._settings[owner]["trace_count"] = str(count - 1)
        return True
