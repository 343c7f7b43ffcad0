"""Every module of `torch_npu` that is provided, and what it holds. Loading this table adds the device `npu`."""

import unittest
from collections.abc import Mapping
from types import SimpleNamespace

import netkiln.torch


def _set_compile_mode(jit_compile: bool = False) -> None:
    """Every operator is compiled, in either mode."""


def _modules() -> dict[str, Mapping[str, object]]:
    netkiln.torch.register("npu")  # before the imports, since it explains a missing PyTorch
    from netkiln.compat.npu import operators, testing
    from netkiln.torch.device import module as device_module

    options = {"config": SimpleNamespace(allow_internal_format=False), "set_compile_mode": _set_compile_mode}
    vars(device_module).update(options)
    return {
        "torch_npu": operators.OPERATORS,
        "torch_npu.npu": {name: getattr(device_module, name) for name in (*device_module.__all__, *options)},
        "torch_npu.testing": {},
        "torch_npu.testing.common_utils": {
            "SupportedDevices": testing.SupportedDevices,
            "create_common_tensor": testing.create_common_tensor,
            "get_npu_device": testing.get_npu_device,
        },
        "torch_npu.testing.testcase": {"TestCase": testing.TestCase, "run_tests": unittest.main},
    }


MODULES = _modules()
