"""Complex numbers, Fourier transforms, special functions and synchronised batch norm, against PyTorch's CPU."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from torch import fft, special
from torch.testing import assert_close

import netkiln as nk

COMPLEX = {
    "arithmetic": lambda z, x: (z * z.conj() + x) / (z - 2j) - (1 + 1j),
    "functions": lambda z, x: torch.stack(
        [z.exp(), z.log(), z.sqrt(), z.sin(), z.cos(), z.tan(), z.tanh(), z.sigmoid(), z**1.5, z.sgn()]
    ),
    "parts": lambda z, x: torch.polar(z.abs(), z.angle() + x).imag + torch.complex(x, z.real).sum(0).real,
    "products": lambda z, x: torch.addmm(z[:, :3], z, z.mH, beta=2j),
    "conjugates": lambda z, x: (z.mH @ z)[0] * z[0].conj().dot(z[1]) + z.conj().conj_physical(),
    "moves": lambda z, x: torch.where(x > 0, torch.cat([z[1:], x[:1]]).flip(1), 1j)[[2, 0]].to(torch.cdouble),
    "transforms": lambda z, x: (
        fft.ifft2(fft.fft(z, 150, norm="ortho"))[:, :4] + fft.rfft(fft.irfft(z, 7, norm="forward"))
    ),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_numbers_and_their_gradients(name, device):
    def results(place):
        torch.manual_seed(0)
        z, x = (torch.randn(3, 4, dtype=dtype).to(place).requires_grad_() for dtype in (torch.cfloat, torch.float))
        y = COMPLEX[name](z, x)
        return y, *torch.autograd.grad(y, z, y.detach())

    assert_close(results(device), results("cpu"), rtol=1e-4, atol=1e-4, check_device=False)


class Spectrum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.turns = torch.nn.Buffer(torch.randn(9, 1, dtype=torch.cfloat))

    def forward(self, x):
        spectrum = torch.stft(x, 16, 4, window=torch.hann_window(16, device=x.device), return_complex=True)
        return torch.view_as_real(spectrum * self.turns).sum(-1) + spectrum.abs() ** 2


def test_a_spectrogram_runs_in_every_way(device):
    model, x = Spectrum(), torch.randn(2, 64)
    exported = nk.compile(torch.export.export(model, (x,))).run({"x": x.numpy()})["output"]
    for found in (torch.from_numpy(exported), torch.compile(model, backend="netkiln")(x)):
        assert_close(found, model(x), rtol=1e-4, atol=1e-4)
    assert_close(model(x), model.to(device)(x.to(device)).cpu(), rtol=1e-4, atol=1e-4)


def test_compiled_graphs_take_and_give_complex_tensors():
    z = torch.randn(3, 4, dtype=torch.cfloat)
    compiled = torch.compile(lambda z: (z * z + 1j).T * 2, backend="netkiln")
    for each in (z, z.T.conj()):
        assert_close(compiled(each), (each * each + 1j).T * 2)


def test_an_operator_with_no_complex_form_is_refused(device):
    with pytest.raises(NotImplementedError, match="does not take complex numbers"):
        torch.ones(2, dtype=torch.cfloat, device=device).acosh()


X = np.concatenate([np.geomspace(1e-6, 300, 150), -np.geomspace(1e-6, 300, 150), [0]])
FUNCTIONS = {
    **{f"bessel_{name}": getattr(scipy.special, name) for name in ("j0", "j1", "y0", "y1")},
    **{f"modified_bessel_{name}": getattr(scipy.special, name) for name in ("k0", "k1")},
    "scaled_modified_bessel_k1": scipy.special.k1e,
    "airy_ai": lambda x: scipy.special.airy(x)[0],
    "spherical_bessel_j0": lambda x: np.sinc(x / math.pi),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bessel_functions_agree_with_scipy(name, device):
    found = getattr(special, name)(torch.from_numpy(X).to(device)).cpu()
    np.testing.assert_allclose(found, FUNCTIONS[name](X), rtol=1e-9, atol=1e-300 if "_k" in name else 1e-9)


def test_incomplete_gamma_agrees_with_scipy(device):
    a, x = np.geomspace(1e-3, 1e4, 23)[:, None], np.array([0, *np.geomspace(1e-3, 1e4, 23), np.inf])
    for name in ("gammainc", "gammaincc"):
        found = getattr(special, name)(*(torch.from_numpy(each).to(device) for each in (a, x))).cpu()
        np.testing.assert_allclose(found, getattr(scipy.special, name)(a, x), rtol=1e-8, atol=1e-300)


@pytest.mark.parametrize("name", ["shifted_chebyshev_polynomial_v", "hermite_polynomial_h", "legendre_polynomial_p"])
def test_each_element_has_its_own_degree(name, device):
    x, degree = torch.linspace(-2, 2, 9, dtype=torch.double), torch.arange(-1.0, 12)[:, None]
    assert_close(getattr(special, name)(x.to(device), degree.to(device)).cpu(), getattr(special, name)(x, degree))


def test_the_parts_of_synchronised_batch_norm_add_up_to_batch_norm(device):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((5, 3, 4), (3,), (3,)))
    running, gradient = [torch.zeros(3), torch.ones(3)], torch.randn(5, 3, 4)
    own = [each.to(device) for each in running]
    y = torch.nn.functional.batch_norm(x, *running, weight, bias, True, 0.1, 1e-5)
    expected = [y, *running, *torch.autograd.grad(y, (x, weight, bias), gradient)]

    parts, gradients = (each.detach().to(device).split([2, 3]) for each in (x, gradient))
    weight, bias, counts = weight.detach().to(device), bias.detach().to(device), torch.tensor([8, 12], device=device)
    rows = map(torch.stack, zip(*(torch.batch_norm_stats(each, 1e-5) for each in parts), strict=True))
    statistics = torch.batch_norm_gather_stats_with_counts(parts[0], *rows, *own, 0.1, 1e-5, counts)
    pairs = list(zip(gradients, parts, strict=True))
    sums = [torch.batch_norm_backward_reduce(*each, *statistics, weight, True, True, True) for each in pairs]
    *totals, of_weight, of_bias = (a + b for a, b in zip(*sums, strict=True))
    of_x = torch.cat([torch.batch_norm_backward_elemt(*each, *statistics, weight, *totals, counts) for each in pairs])
    found = torch.cat([torch.batch_norm_elemt(each, weight, bias, *statistics, 1e-5) for each in parts])
    assert_close([found, *own, of_x, of_weight, of_bias], expected, check_device=False)


@pytest.mark.parametrize("options", [{"upper": True, "left": False}, {"upper": False, "unitriangular": True}])
def test_a_triangular_system_is_solved(options, device):
    a, b = torch.rand(2, 1, 5, 5) + torch.eye(5), torch.randn(3, 5, 5)
    a[..., 4 * options["upper"], 2] = math.nan  # in the other triangle
    found = torch.linalg.solve_triangular(a.to(device), torch._neg_view(b.to(device)), **options)
    assert_close(found.cpu(), torch.linalg.solve_triangular(a, -b, **options))
