"""Options of sessions and of runs. Most only tune ONNX Runtime, and are kept without effect."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from netkiln.onnxruntime.errors import refusal
from netkiln.onnxruntime.values import OrtValue
from netkiln.runtime.cancellation import Cancellation


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


@dataclass(eq=False)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    optimized_model_filepath: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict)  # by a field of a dimension, and its text
    _initializers: dict[str, OrtValue] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["dim_param", name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise refusal("register_custom_ops_library", "write the operator with netkiln.extend")

    def add_external_initializers_from_files_in_memory(self, *arguments: object) -> NoReturn:
        raise refusal("add_external_initializers_from_files_in_memory", "use add_external_initializers")


@dataclass(eq=False)
class RunOptions(_Options):
    only_execute_path_to_fetches: bool = False
    _cancellation: Cancellation = field(default_factory=Cancellation)

    @property
    def terminate(self) -> bool:
        """Setting it ends the runs that have these options, and those that start until it is cleared."""
        return self._cancellation.is_cancelled

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        if is_set:
            self._cancellation.cancel()
        elif self.terminate:
            self._cancellation = Cancellation()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise refusal("add_active_adapter", "pass the adapter's weights as inputs")
