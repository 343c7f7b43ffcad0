"""Checks a model's configuration, and fills in Triton's defaults."""

import math
from typing import Any

from tritonclient.grpc import model_config_pb2

from netkiln.base.dtypes import DType
from netkiln.base.errors import ModelError
from netkiln.serve.messages import datatype_of, dtype_of
from netkiln.serve.signature import Port, Signature

_GROUP = model_config_pb2.ModelInstanceGroup
_MOST_INSTANCES = 256
_IDLE_MICROSECONDS = 1_000_000


class ConfigError(ModelError):
    """`near` is text by which to find the line at fault."""

    def __init__(self, message: str, near: str = "") -> None:
        super().__init__(message)
        self.near = near


def dtype_in(tensor: Any, name: str) -> DType:
    if not tensor.data_type or tensor.data_type not in model_config_pb2.DataType.values():
        raise ConfigError(f"'{name}' has no data_type", f'"{name}"')
    return dtype_of(model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_").replace("STRING", "BYTES"))


def data_type_for(dtype: DType) -> int:
    return int(model_config_pb2.DataType.Value("TYPE_" + datatype_of(dtype).replace("BYTES", "STRING")))


def complete(config: Any) -> Signature:
    if config.max_batch_size < 0:
        raise ConfigError("max_batch_size is negative", "max_batch_size")
    if config.WhichOneof("scheduling_choice") == "ensemble_scheduling":
        config.model_transaction_policy.SetInParent()
    else:
        fill_defaults(config)
        _check_batching(config)
    return Signature(config.name, config.max_batch_size, _ports(config, "input"), _ports(config, "output"))


def _ports(config: Any, role: str) -> dict[str, Port]:
    ports, batch = {}, (-1,) * bool(config.max_batch_size)
    for tensor in getattr(config, role):
        name, dims, near = tensor.name, tuple(tensor.dims), f'"{tensor.name}"'
        if not name or name in ports:
            raise ConfigError(f"two {role}s are named '{name}'" if name else f"an {role} has no name", near)
        reshape = tuple(tensor.reshape.shape) if tensor.HasField("reshape") else None
        if any(size < -1 for size in (*dims, *(reshape or ()))):
            raise ConfigError(f"{role} '{name}' has a size below -1", near)
        if reshape is not None and (reshape.count(-1), math.prod(reshape)) != (dims.count(-1), math.prod(dims)):
            raise ConfigError(f"{role} '{name}' cannot be reshaped from {list(dims)} to {list(reshape)}", near)
        optional = role == "input" and tensor.optional
        ports[name] = Port(dtype_in(tensor, name), batch + dims, optional, None if reshape is None else batch + reshape)
    return ports


def fill_defaults(config: Any) -> None:
    """For any model but an ensemble."""
    groups = config.instance_group
    if not groups:
        groups.add(name=config.name)
    for number, group in enumerate(groups):
        if not 0 <= group.count <= _MOST_INSTANCES:
            raise ConfigError(f"an instance group's count must be from 1 to {_MOST_INSTANCES}", "count")
        group.name, group.count = group.name or f"{config.name}_{number}", group.count or 1
        if group.kind != _GROUP.KIND_MODEL:
            group.kind = _GROUP.KIND_CPU
        del group.gpus[:]
    for name in ("input_pinned_memory", "output_pinned_memory"):
        if not config.optimization.HasField(name):
            getattr(config.optimization, name).enable = True
    for parent, name in ((config, "dynamic_batching"), (config.sequence_batching, "oldest")):
        preferred = getattr(parent, name).preferred_batch_size
        if parent.HasField(name) and not preferred and config.max_batch_size > 0:
            preferred.append(config.max_batch_size)
    if config.HasField("sequence_batching"):
        sequences = config.sequence_batching
        sequences.max_sequence_idle_microseconds = sequences.max_sequence_idle_microseconds or _IDLE_MICROSECONDS


def passive_flags(config: Any) -> list[bool]:
    """For each instance, whether it is loaded only, and gets no requests."""
    return [group.passive for group in config.instance_group for _ in range(group.count)]


def _check_batching(config: Any) -> None:
    batching = config.dynamic_batching
    if any(not 1 <= size <= config.max_batch_size for size in batching.preferred_batch_size):
        raise ConfigError("a preferred_batch_size is not from 1 to max_batch_size", "preferred_batch_size")
    if batching.priority_levels and not 1 <= batching.default_priority_level <= batching.priority_levels:
        raise ConfigError("default_priority_level is not from 1 to priority_levels", "priority_level")
