"""Metadata and statistics, as dictionaries whose keys are both the JSON's and the protobuf messages'."""

from dataclasses import asdict
from importlib.metadata import version as package_version
from typing import Any

from netkiln.serve.catalog import Catalog
from netkiln.serve.messages import datatype_of
from netkiln.serve.signature import Port
from netkiln.serve.statistics import Duration

EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
]


def server_metadata(has_shared_memory: bool) -> dict[str, Any]:
    extensions = [*EXTENSIONS, "system_shared_memory"] if has_shared_memory else EXTENSIONS
    return {"name": "netkiln", "version": package_version("netkiln"), "extensions": extensions}


def model_metadata(catalog: Catalog, name: str, version: str) -> dict[str, Any]:
    model = catalog.find(name, version)
    return {
        "name": model.name,
        "versions": [str(number) for number in sorted(each.version for each in catalog.versions(name, version))],
        "platform": model.platform,
        "inputs": _tensors(model.signature.inputs),
        "outputs": _tensors(model.signature.outputs),
    }


def model_statistics(catalog: Catalog, name: str, version: str) -> dict[str, Any]:
    """Without a name, of every model. Without a version, of every version."""
    entries = []
    for model in catalog.versions(name, version) if name else catalog.models():
        figures = model.statistics.current()
        entries.append(
            {
                "name": model.name,
                "version": str(model.version),
                "last_inference": figures.last_inference_ms,
                "inference_count": figures.inference_count,
                "execution_count": figures.execution_count,
                "inference_stats": {
                    "success": asdict(figures.success),
                    "fail": asdict(figures.fail),
                    "queue": asdict(figures.queue),
                    **_computing(figures.compute),
                    "cache_hit": asdict(figures.cache_hit),
                    "cache_miss": asdict(figures.cache_miss),
                },
                "response_stats": {},
                "batch_stats": [
                    {"batch_size": size, **_computing(figures.batches[size])} for size in sorted(figures.batches)
                ],
                "memory_usage": [],
            }
        )
    return {"model_stats": entries}


def _tensors(ports: dict[str, Port]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": datatype_of(port.dtype), "shape": list(port.shape)} for name, port in ports.items()
    ]


def _computing(duration: Duration) -> dict[str, dict[str, int]]:
    # Triton times the copies to and from a device. There are none here.
    copying = {"count": duration.count, "ns": 0}
    return {"compute_input": copying, "compute_infer": asdict(duration), "compute_output": copying}
