"""A model's configuration in its JSON form: looking things up in it, and completing it."""

import json
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]


def _named(entries: list[Json], name: str) -> Json | None:
    return next((entry for entry in entries if entry["name"] == name), None)


def get_input_config_by_name(model_config: Json, name: str) -> Json | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Json, name: str) -> Json | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


class ModelConfig:
    """What `auto_complete_config` is given. It may add to what is written, but contradicting that is a ValueError."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Json = {"max_batch_size": 0, "input": [], "output": [], **json.loads(model_config)}

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Json:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"the configuration has max_batch_size {written}, but the model takes {max_batch_size}")
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                raise ValueError(f"the configuration has {scheduler}, so the model cannot have dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Json) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has only 'decoupled', not '{min(unknown)}'")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        if policy.get("decoupled") and not transaction_policy_dict.get("decoupled", True):
            raise ValueError("the configuration says that the model is decoupled, but the model says it is not")
        policy.update(transaction_policy_dict)

    def add_input(self, input: Json) -> None:
        self._add("input", input, extras={"optional"})

    def add_output(self, output: Json) -> None:
        self._add("output", output, extras=set())

    def _add(self, role: str, tensor: Json, extras: set[str]) -> None:
        required = {"name", "data_type", "dims"}
        subject = f"{role} '{tensor.get('name', '')}'"
        if missing := required - tensor.keys():
            raise ValueError(f"{subject} lacks '{min(missing)}'")
        if unknown := tensor.keys() - required - extras:
            allowed = ", ".join(sorted(required | extras))
            raise ValueError(f"{subject} has '{min(unknown)}', but may have only {allowed}")
        tensor = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        written = _named(self._model_config[role], tensor["name"])
        if written is None:
            self._model_config[role].append(tensor)
            return
        for field in ("data_type", "dims"):
            if written.get(field) not in (None, "TYPE_INVALID", [], tensor[field]):
                raise ValueError(f"{subject} has {field} {written[field]} in the configuration, not {tensor[field]}")
        written.update(tensor)
