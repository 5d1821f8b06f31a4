"""Complex tensors and `torch.fft`, by both routes."""

from types import SimpleNamespace

import pytest
import torch
from bridge_harness import agree, leaf
from step_harness import compare, training
from torch import nn

QUICK = {"options": {"backend": "numpy"}}


class FourierOperator(nn.Module):
    """One layer of a Fourier neural operator in two dimensions."""

    def __init__(self):
        super().__init__()
        self.lift, self.mix, self.project = nn.Linear(1, 3), nn.Conv2d(3, 3, 1), nn.Linear(3, 1)
        self.double()
        self.low, self.high = (nn.Parameter(torch.rand(3, 3, 2, 2, dtype=torch.cdouble)) for _ in range(2))

    def forward(self, x):
        x = self.lift(x).permute(0, 3, 1, 2)
        spectrum = torch.fft.rfft2(x)
        kept = torch.zeros(x.shape[0], 3, x.size(-2), x.size(-1) // 2 + 1, dtype=torch.cdouble)
        kept[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], self.low)
        kept[:, :, -2:, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -2:, :2], self.high)
        x = torch.fft.irfft2(kept, s=(x.size(-2), x.size(-1))) + self.mix(x)
        return self.project(torch.tanh(x).permute(0, 2, 3, 1))


def fields(call):
    return [torch.randn(2, 5, 6, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(call))]


def test_a_fourier_operator_through_dynamo():
    agree(FourierOperator(), leaf(2, 5, 6, 1), **QUICK)


def test_a_fourier_operator_as_a_whole_step():
    program = compare(lambda: training(FourierOperator(), lambda net, x: (net(x) - x).square().mean()), 3, None, fields)
    assert "runs in PyTorch" not in program.step.jit_debug_info()
    assert "100%" in program.step.jit_debug_info()


def test_complex_operands_and_results():
    def fn(z, w, x):
        y = (z * w.conj() / (2j + x)).exp() + torch.polar(x.exp(), z.imag) * torch.complex(x, w.real)
        transforms = torch.fft.ifft(y, norm="ortho"), torch.fft.fft2(x), torch.fft.hfft(w, 5), torch.fft.ihfft(x)
        return (z @ w.mH).T * 2, z.abs() * w.angle(), torch.cat([z, x]).sum(0) ** 2, *transforms

    agree(fn, leaf(3, 4, dtype=torch.cdouble), leaf(3, 4, dtype=torch.cdouble).conj(), leaf(3, 4), **QUICK)


def written_through_a_view(z):
    y = z * 2
    mirrored = y.conj()
    y.real.mul_(3)
    return mirrored * y


@pytest.mark.parametrize("fn", [written_through_a_view, lambda z: (z * 2).sigmoid() * z])
def test_what_cannot_be_compiled_is_left_to_pytorch(fn):
    z = leaf(3, dtype=torch.cdouble)
    torch.testing.assert_close(torch.compile(fn, backend="stagejit", **QUICK)(z), fn(z))


def test_a_step_that_returns_and_updates_complex_tensors():
    def build():
        model = nn.Linear(2, 2, dtype=torch.cdouble)

        def step(z):
            (slope,) = torch.autograd.grad(model(z.requires_grad_()).sin().imag.sum(), z, create_graph=True)
            (slope.conj() * slope).real.sum().backward(inputs=list(model.parameters()))
            with torch.no_grad():
                model.weight -= 0.01 * model.weight.grad
            return slope.detach().T * 1j, written_through_a_view(z.detach())

        return SimpleNamespace(step=step, model=model)

    compare(build, 4, 2, lambda call: [torch.view_as_complex(fields(call)[0].reshape(-1, 2, 2)).clone()])


def test_general_eigenvalues_and_vectors():
    def fn(a):
        values, vectors = torch.linalg.eig(a)
        return torch.linalg.eigvals(a).exp().sum(), (vectors * values) @ vectors.mH

    agree(fn, leaf(3, 3), **QUICK)
