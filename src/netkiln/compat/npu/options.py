"""What `torch.npu` has beyond the device's own module. Most are settings of an NPU, which change nothing here."""

from enum import IntEnum
from functools import partial
from types import SimpleNamespace

import torch


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33


class GradScaler(torch.amp.GradScaler):
    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._fixed_scale = None if dynamic else float(init_scale)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(self._fixed_scale if new_scale is None else new_scale)


class autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


def _set_compile_mode(jit_compile: bool = False) -> None:
    """Every operator is compiled, in either mode."""


def _ignore(*settings: object, **options: object) -> None:
    pass


AMP = {
    "GradScaler": GradScaler,
    "autocast": autocast,
    "custom_fwd": partial(torch.amp.custom_fwd, device_type="npu"),
    "custom_bwd": partial(torch.amp.custom_bwd, device_type="npu"),
}
OPTIONS = {
    "config": SimpleNamespace(allow_internal_format=False),
    "conv": SimpleNamespace(allow_hf32=False),
    "matmul": SimpleNamespace(allow_hf32=False),
    "set_compile_mode": _set_compile_mode,
    "is_jit_compile_false": lambda: True,
    "get_npu_overflow_flag": lambda: False,  # an overflow shows as an infinity
    "_is_gte_cann_version": lambda version, module="CANN": True,
    **dict.fromkeys(("clear_npu_overflow_flag", "set_mm_bmm_format_nd", "set_option", "use_compatible_impl"), _ignore),
    **{
        f"{name}_autocast_{what}": partial(getattr(torch, f"{name}_autocast_{what}"), "npu")
        for name, what in (("is", "enabled"), ("set", "enabled"), ("get", "dtype"), ("set", "dtype"))
    },
}
