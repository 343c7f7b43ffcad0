"""Finds what a configuration says that has no effect here.

It lists the fields that do have one, so that a field that Triton adds later is warned of too.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tritonclient.grpc import model_config_pb2

_TENSOR = ("name", "data_type", "dims", "reshape")
# A path stands for all that is below it. `format` is for clients to read, in Triton too.
_OF_ANY_MODEL = {
    *("name", "platform", "backend", "version_policy", "max_batch_size", "response_cache"),
    *(f"input.{name}" for name in (*_TENSOR, "format", "optional")),
    *(f"output.{name}" for name in (*_TENSOR, "label_filename")),
}
_OF_ENSEMBLE = _OF_ANY_MODEL | {
    f"ensemble_scheduling.step.{name}" for name in ("model_name", "model_version", "input_map", "output_map")
}
_OF_TEXT = _OF_ANY_MODEL | {"default_model_filename", "parameters", "model_transaction_policy", "model_warmup"}
_OF_PYTHON = _OF_TEXT | {
    "input.allow_ragged_batch",
    *(f"instance_group.{name}" for name in ("name", "kind", "count", "passive")),
    "dynamic_batching",
    *(f"sequence_batching.{name}" for name in ("direct", "oldest", "control_input", "max_sequence_idle_microseconds")),
    *(
        f"sequence_batching.state.{name}"
        for name in ("input_name", "output_name", "data_type", "dims", "initial_state")
    ),
}
_HONOURED = {"text": _OF_TEXT, "python": _OF_PYTHON, "compiled": _OF_PYTHON | {"batch_input", "batch_output"}}


def ignored_fields(written: Any, completed: Any, kind: str, is_cached: bool = False) -> list[str]:
    """`kind` is the back end: compiled, text, python or ensemble."""
    found = []
    if written.response_cache.enable and not is_cached:
        found.append("response_cache (it needs --cache-config, and a model with one response and no sequences)")
    if kind == "ensemble":
        found += _paths_outside(_OF_ENSEMBLE, written)
        if completed.model_transaction_policy.decoupled:  # which its steps decide
            found = [path for path in found if path != "model_transaction_policy"]
        return list(dict.fromkeys(found))
    found += [*_paths_outside(_HONOURED[kind], written), *_idle_batching(written, completed.max_batch_size)]
    if any(group.kind == model_config_pb2.ModelInstanceGroup.KIND_GPU for group in written.instance_group):
        found.insert(0, "KIND_GPU (the instances run on the CPU)")
    unread = [name for name, each in written.parameters.items() if not _is_read(name, each.string_value, kind)]
    return list(dict.fromkeys([*found, *(f"the parameter {name}" for name in sorted(unread))]))


def _is_read(parameter: str, value: str, kind: str) -> bool:
    if kind == "python":
        return parameter != "EXECUTION_ENV_PATH"  # any other is the model's own
    return parameter == "weights" or (parameter == "intra_op_thread_count" and value.isdecimal())


def _paths_outside(honoured: set[str], message: Any, prefix: str = "") -> Iterator[str]:
    for field, value in message.ListFields():
        path = prefix + field.name
        if path in honoured:
            continue
        is_single = field.has_presence
        if any(each.startswith(f"{path}.") for each in honoured):
            for item in [value] if is_single else value:
                yield from _paths_outside(honoured, item, f"{path}.")
        elif path == "optimization":  # a drawer of unrelated settings
            yield from _paths_outside(honoured, value, f"{path}.")
        elif not (is_single and field.message_type) or value.ListFields():  # an empty message asks for nothing
            yield path


def _idle_batching(config: Any, max_batch_size: int) -> Iterator[str]:
    """Settings that need another, which is missing."""
    batching, sequences = config.dynamic_batching, config.sequence_batching
    delays = (each.max_queue_delay_microseconds for each in (batching, sequences.oldest, sequences.direct))
    if any(delays) and not max_batch_size:
        yield "max_queue_delay_microseconds (it needs a max_batch_size)"
    if any(not 1 <= size <= max_batch_size for size in sequences.oldest.preferred_batch_size):
        yield "a preferred_batch_size that is not from 1 to max_batch_size"
    if bool(sequences.direct.max_queue_delay_microseconds) != bool(sequences.direct.minimum_slot_utilization):
        yield "sequence_batching.direct (max_queue_delay_microseconds and minimum_slot_utilization need each other)"
    if batching.default_priority_level and not batching.priority_levels:
        yield "default_priority_level (it needs priority_levels)"
    policies: Mapping[int, Any] = batching.priority_queue_policy
    if any(not 1 <= level <= batching.priority_levels for level in policies):
        yield "a priority_queue_policy whose level is not from 1 to priority_levels"
    for policy in (batching.default_queue_policy, *policies.values()):
        for name in ("allow_timeout_override", "timeout_action"):
            if getattr(policy, name) and not policy.default_timeout_microseconds:
                yield f"{name} (it needs default_timeout_microseconds)"
