"""The layers of `torch.nn` on the device, compiled and exported. `layers.py` alone runs them all on generated code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

HERE = Path(__file__).parent
# They compute nothing themselves.
CONTAINERS = {"Container", "Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "DataParallel"}
BASES = {"RNNBase", "RNNCellBase"}
SWEEPS = {
    "every case on the device": ["--reference", "--ways", "device"],
    "a part traced": ["--reference", "--ways", "compile", "export", "--part", "1/5"],
    "a part on generated code": ["--part", "3/25"],
}


def test_every_layer_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    from layer_cases import CASES

    layers = {name for name, each in vars(nn).items() if isinstance(each, type) and issubclass(each, nn.Module)}
    assert layers - CONTAINERS - BASES <= {name.partition("/")[0] for name in CASES}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_layers_match_the_cpu(sweep, tmp_path):
    command = [sys.executable, HERE / "layers.py", *SWEEPS[sweep]]
    environment = {**os.environ, "NETKILN_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    lines = [line.split(" | ") for line in run.stdout.splitlines() if " | " in line]
    assert [line for line in lines if line[0] in ("missing", "WRONG")] == []
    assert run.returncode == 0, run.stderr
    assert sum(line[0] == "equal" for line in lines) > 0.9 * len(lines)
