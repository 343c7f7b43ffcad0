"""Every module of `torch_npu` that is provided, and what it holds. Loading this table adds the device `npu`."""

import unittest
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace

import netkiln.torch


def _named(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def _modules() -> dict[str, Mapping[str, object]]:
    netkiln.torch.register("npu")  # before the imports, since it explains a missing PyTorch
    import torch

    from netkiln.compat.npu import operators, options, registry, testing, transfer
    from netkiln.torch.device import module as device

    vars(device).update(options.OPTIONS, amp=SimpleNamespace(**options.AMP))
    npu = {name: getattr(device, name) for name in (*device.__all__, *options.OPTIONS)}
    float8 = {name: getattr(torch, name) for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")}
    makers = "create_common_tensor create_dtype_tensor get_npu_device test_2args_broadcast"
    return {
        "torch_npu": {**registry.OPERATORS, **float8, "Format": options.Format, "__version__": torch.__version__},
        "torch_npu.atb": _named(operators.inference, "npu_paged_cache_load"),
        "torch_npu.contrib": {},
        "torch_npu.contrib.transfer_to_npu": {"__on_import__": transfer.transfer},
        "torch_npu.npu": npu,
        "torch_npu.npu.amp": options.AMP,
        "torch_npu.npu.utils": npu,
        "torch_npu.optim": {
            f"NpuFused{name}": getattr(torch.optim, name) for name in ("Adam", "AdamW", "RMSprop", "SGD")
        },
        "torch_npu.testing": {},
        "torch_npu.testing.common_distributed": _named(testing, "skipIfUnsupportMultiNPU"),
        "torch_npu.testing.common_utils": _named(testing, f"SkipIfNotGteCANNVersion SupportedDevices {makers}"),
        "torch_npu.testing.decorator": _named(testing, "Dtypes Formats instantiate_tests"),
        "torch_npu.testing.testcase": {"TestCase": testing.TestCase, "run_tests": unittest.main},
    }


MODULES = _modules()
