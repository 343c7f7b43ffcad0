"""What is known of one compiled model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.formats.kiln import Manifest

if TYPE_CHECKING:
    from netkiln.quant.report import LayerReport
    from netkiln.report.flow import Flow
    from netkiln.report.peaks import Peaks


class KernelTime(NamedTuple):
    milliseconds: float
    gflops: float


def median_times(timers: Array) -> list[KernelTime]:
    """`timers` has, for each run and each kernel, its nanoseconds and its operations."""
    return [KernelTime(time / 1e6, flops / max(time, 1)) for time, flops in np.median(timers, 0).tolist()]


@dataclass(frozen=True)
class Profile:
    title: str
    manifest: Manifest
    facts: Mapping[str, str]
    remarks: Sequence[str] = ()  # why parts are missing
    flow: "Flow | None" = None
    times: Sequence[KernelTime] = ()
    peaks: "Peaks | None" = None
    layers: Sequence["LayerReport"] = ()
