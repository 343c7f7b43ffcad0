"""The eager device, against PyTorch's CPU."""

import copy
import io
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import netkiln as nk
import netkiln.torch
from netkiln.torch.device import guard, kernels

pytestmark = pytest.mark.usefixtures("device")


def counting(*shape, device="kiln"):
    return torch.arange(float(torch.Size(shape).numel())).reshape(shape).to(device)


def assert_as_on_cpu(function):
    found, expected = function("kiln"), function("cpu")
    assert found.device.type == "kiln"
    assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-5)
    assert found.stride() == expected.stride()


VIEWS = {
    "transposed": lambda x: x.transpose(0, -1),
    "shifted": lambda x: x[1:],
    "stepped": lambda x: x[..., ::2],
    "selected": lambda x: x[:, 1],
    "diagonal": lambda x: x.diagonal(),
    "empty": lambda x: x[:0],
}


@settings(max_examples=12)
@given(st.lists(st.sampled_from(sorted(VIEWS)), max_size=2))
def test_writing_to_a_view_changes_its_base(names):
    def written(device):
        view = base = counting(4, 4, 4, device=device)
        for name in names:
            view = VIEWS[name](view)
        assert view.mul_(3).untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
        return base

    assert_as_on_cpu(written)


@pytest.mark.parametrize(
    "function",
    [
        lambda device: counting(3, 4, device=device).t().clone(),
        lambda device: counting(3, 4, device=device)[:, ::2].clone(),
        lambda device: counting(3, 1, device=device).expand(3, 4).contiguous(),
        lambda device: counting(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last) + 1,
        lambda device: counting(3, device=device)._neg_view().clone(),
        lambda device: counting(3, device=device).to(torch.int16),
        lambda device: counting(4, device=device).resize_(2, 3)[0],
        lambda device: torch.add(counting(3, device=device), 1, out=torch.empty(0, device=device)),
        lambda device: counting(3, device=device) * torch.tensor(2.0),
        lambda device: counting(0, 3, device=device).sum(0),
    ],
)
def test_results_have_the_values_and_strides_of_the_cpus(function):
    assert_as_on_cpu(function)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64, torch.half, torch.float, torch.double])
def test_an_element_is_read_as_a_number(dtype):
    values = torch.tensor([0, -2.5]).to(dtype)
    assert [repr(each.item()) for each in values.to("kiln")] == [repr(each.item()) for each in values]


def test_growing_a_tensor_moves_its_views_too():
    x = counting(4)
    view = x[2:]
    x.resize_(100_000)[2:4].copy_(torch.tensor([7.0, 8.0]))
    assert view.tolist() == [7, 8]


def test_memory_is_not_reused_while_a_view_lives():
    view = counting(100_000)[-1:]
    others = [torch.zeros(100_000).to("kiln") for _ in range(3)]
    assert (view.item(), len({each.data_ptr() for each in others})) == (99_999, 3)


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_share_memory_with_each_other_only(duplicate):
    x = counting(4)
    whole, part = duplicate([x, x[2:]])
    part.copy_(torch.tensor(9.0))
    assert (whole.device, whole.tolist(), x.tolist()) == (x.device, [0, 1, 9, 9], [0, 1, 2, 3])


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_a_tensor_pickles(dumps):
    found = pickle.loads(dumps(counting(3)))
    assert (found.device.type, found.tolist()) == ("kiln", [0, 1, 2])


def test_moving_a_module_keeps_its_weights_tied():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    nn.Sequential(first, second).to("kiln")
    assert second.weight is first.weight and first.weight.device.type == "kiln"


def test_seeds_and_saved_states_repeat_the_draws():
    def draw():
        return torch.rand(8, device="kiln").tolist()

    torch.manual_seed(1)
    first = draw()
    with torch.random.fork_rng(device_type="kiln"):
        second = draw()
    assert draw() == second != first
    torch.manual_seed(1)
    assert draw() == first
    torch.manual_seed(2)
    assert draw() != first


def test_a_new_size_or_number_compiles_nothing(monkeypatch):
    def compute(rows, columns, device):
        x = counting(rows, columns, device=device)
        return (x * (1 / rows)).softmax(1).sum(0) + x[0]

    compute(3, 5, "kiln")
    monkeypatch.setattr(kernels, "_compile", None)
    for rows, columns in [(2, 7), (33, 18), (100, 1000)]:
        assert_close(compute(rows, columns, "kiln").cpu(), compute(rows, columns, "cpu"))


def test_only_the_size_that_an_error_blames_is_compiled_in(monkeypatch):
    torch.unbind_copy(counting(3, 5))
    monkeypatch.setattr(kernels, "_compile", None)
    assert_close([each.cpu() for each in torch.unbind_copy(counting(3, 7))], list(counting(3, 7, device="cpu")))


def test_a_failed_check_quotes_the_sizes_of_its_own_call():
    for size in (4, 9):
        with pytest.raises(RuntimeError, match=rf"the source has the shape \({size}\), but must have \(2\)") as raised:
            counting(20).put(torch.tensor([0, 1], device="kiln"), counting(size))
        assert not isinstance(raised.value, IndexError)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: counting(3) + counting(4), RuntimeError, "must match the size"),
        (lambda: counting(3, 2) @ counting(3, 2), RuntimeError, r"\[3, 2\]"),
        (lambda: counting(3) + torch.ones(3), RuntimeError, "same device"),
        (lambda: counting(3)[torch.tensor([5])], IndexError, "index 5 is out of range"),
        (lambda: counting(3).gather(0, torch.tensor([-1], device="kiln")), IndexError, "index -1 is out of range"),
        (lambda: nn.functional.embedding(torch.tensor([-1], device="kiln"), counting(3, 2)), IndexError, "negative"),
        (lambda: counting(3)[counting(4) > 1], IndexError, r"shape.*\b4\b.*\b3\b"),
        (lambda: counting(2).repeat_interleave(torch.tensor([2**45, 1], device="kiln")), torch.OutOfMemoryError, "fit"),
        (lambda: counting(3).sum(2), IndexError, "out of range"),
        (lambda: counting(3).view(2, 2), RuntimeError, "invalid for input of size 3"),
        (lambda: counting(3).as_strided([9], [1]), RuntimeError, "out of bounds"),
        (lambda: counting(1).expand(3).add_(1), RuntimeError, "single memory location"),
        (lambda: torch.empty(-1, device="kiln"), RuntimeError, "negative dimension"),
        (lambda: torch.empty(2**50, device="kiln"), torch.OutOfMemoryError, "does not fit"),
        (lambda: torch.empty(1, device="kiln:1"), RuntimeError, "no device kiln:1"),
        (lambda: torch.linalg.qr(counting(2, 2)), NotImplementedError, "aten.linalg_qr"),
        (lambda: netkiln.torch.register("other"), nk.Error, "has 'kiln' already"),
    ],
)
def test_misuse_raises_what_pytorch_users_expect(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = counting(1000)
    x.untyped_storage().resize_(0)
    for use in (x.neg, x.clone, x.cpu):
        with pytest.raises(RuntimeError, match="its storage has 0"):
            use()


def test_the_fallback_is_an_option_and_warns():
    x = counting(2, 2) + 1
    netkiln.torch.register(cpu_fallback=True)
    try:
        with pytest.warns(RuntimeWarning, match="aten.linalg_qr"):
            found = torch.linalg.qr(x).R
    finally:
        netkiln.torch.register()
    assert_close(found.cpu(), torch.linalg.qr(x.cpu()).R)
    assert found.device == x.device


def test_an_error_in_a_gradient_hook_reaches_the_caller():
    x = counting(3).requires_grad_()
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.sum().backward()


def test_the_guards_methods_are_where_pytorchs_header_has_them():
    header = Path(torch.__file__).parent / "include/c10/core/impl/DeviceGuardImplInterface.h"
    methods = re.findall(r"^  virtual [^(]*?(\w+)\(", header.read_text(), re.MULTILINE)
    assert {name: methods.index(name) for name in guard._METHODS} == guard._METHODS
    assert len(methods) < guard._MOST_METHODS  # the destructor has two places


def test_threads_compile_and_compute_at_once():
    def work(size):
        x = counting(size).requires_grad_()
        return [torch.autograd.grad(x.cos().sum(), x)[0].cpu() for _ in range(10)]

    sizes = [5, 50, 100_000, 200_000]
    with ThreadPoolExecutor(len(sizes)) as pool:
        for size, results in zip(sizes, pool.map(work, sizes), strict=True):
            assert_close(results, [-counting(size, device="cpu").sin()] * 10)


def test_what_scripts_for_accelerators_call_works():
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 3), batch_size=2, pin_memory=True)
    start, end = torch.kiln.Event(enable_timing=True), torch.kiln.Event(enable_timing=True)
    start.record()
    x = batch.to("kiln", non_blocking=True)
    end.record()
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert start.elapsed_time(end) > 0 and x.to("cpu", non_blocking=True).equal(batch)
    assert x.untyped_storage().new().device == x.device


def test_the_gradient_scaler_skips_a_step_that_overflows():
    def train(device):
        weight = nn.Parameter(counting(3, device=device))
        optimiser, scaler = torch.optim.SGD([weight], 0.5), torch.amp.GradScaler(device, growth_interval=2)
        scales = []
        for factor in (1, float("inf"), 1, 1):
            optimiser.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
        return weight.tolist(), scales

    assert train("kiln") == train("cpu")


def test_a_process_survives_late_registering_interrupts_forks_and_exit():
    script = Path(__file__).with_name("lifetime.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\nat exit 6.0\n", "")
