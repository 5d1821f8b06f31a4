"""`sj.verify` on PyTorch's modules and tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from bridge_harness import compiled, leaf
from torch import nn

import stagejit as sj
from stagejit.interop.torch.operators import LOWERINGS

QUICK = {"options": {"backend": "numpy"}}


def test_a_module_is_checked_by_each_parameter_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Tanh())
    x = leaf(5, 2, dtype=torch.float32)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = sj.verify(compiled(model, **QUICK), x, loss_fn=lambda y: y.square().sum())
    assert "verified Sequential to order 2" in str(report)
    assert report.overruled is None
    assert report.made[1, "finite differences"] == 2 * 5  # at two points, by x and four parameters
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None for p in [x, *model.parameters()])


def test_a_plain_function_with_stops_and_a_captured_tensor():
    w = leaf(3)

    def fn(x):
        with torch.no_grad():
            frozen = x.sin()
        return (x * x.detach() * w * frozen).relu()

    report = sj.verify(fn, leaf(3))
    assert (report.made[1, "finite differences"], report.skipped[1, "finite differences"]) == (4, 0)


def test_finite_differences_overrule_pytorchs_third_derivative_of_layer_norm():
    fn = compiled(lambda x: F.layer_norm(x, (4,)) * x.detach(), **QUICK)
    report = sj.verify(fn, leaf(2, 4, dtype=torch.float32), nderivs=3)
    assert report.overruled == 3
    assert report.made[3, "finite differences"] and not report.made[3, "eager"]
    assert "finite differences side with ours" in str(report)


def test_a_wrong_compiled_gradient_is_caught(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.mul.Tensor, lambda out, x, y: x * y.detach())
    with pytest.raises(sj.VerificationError, match=r"stage 1.*Compiled code differs from eager code too"):
        sj.verify(compiled(lambda x: x * x, **QUICK), leaf(3))


def test_a_wrong_function_is_caught():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.slope

    with pytest.raises(sj.VerificationError, match=r"stage 2.*differs from finite differences"):
        sj.verify(compiled(lambda x: Exp.apply(x.sin()), **QUICK), leaf(3))


def test_a_call_with_nothing_compiled_fails():
    with pytest.raises(sj.VerificationError, match="all of it ran in PyTorch"):
        sj.verify(lambda x: x.logcumsumexp(0), leaf(3))


def test_the_report_counts_what_was_compiled():
    report = sj.verify(compiled(lambda x: (x.sin() * x).logcumsumexp(0).t().exp(), **QUICK), leaf(2, 2), nderivs=1)
    assert "compiled 3 of 4 operators; not compiled: logcumsumexp" in str(report)


def test_the_count_includes_what_dynamo_never_traced():
    untraced = torch.compiler.disable(lambda x: x.sin().sin())
    report = sj.verify(compiled(lambda x: untraced(x.sin()), **QUICK), leaf(2), nderivs=1)
    assert (report.operators, report.uncompiled) == ({"sin": 3}, {"sin": 2})


def test_a_compiled_loss_does_not_hide_that_the_function_was_not():
    with pytest.raises(sj.VerificationError, match="compiled 0 of 1 operators"):
        sj.verify(lambda x: x.logcumsumexp(0), leaf(3), compiled(lambda y: y.sin().sum(), **QUICK))


def test_a_module_that_was_compiled_in_place_is_checked_as_it_runs():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double()
    model.compile(backend="stagejit", **QUICK)
    assert "compiled 2 of 2 operators" in str(sj.verify(model, leaf(3, 2), nderivs=1))
    model.compile(backend="eager")
    with pytest.raises(sj.VerificationError, match="compiled 0 of 2 operators"):
        sj.verify(model, leaf(3, 2))
