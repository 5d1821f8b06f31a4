"""Runs two copies of a training program, one of them compiled, and compares all that each call leaves behind."""

import warnings
from types import SimpleNamespace

import torch
from torch import nn

import stagejit as sj
import stagejit.torch


def network(*middle):
    return nn.Sequential(nn.Linear(2, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).double()


def points(call=0, rows=6):
    return torch.randn(rows, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(call))


def slope_loss(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope - x).square().mean() + model(x).square().mean()


def training(model=None, loss=slope_loss, optimiser=torch.optim.Adam, before_update=None, **extra):
    model = network() if model is None else model
    optimiser = optimiser(model.parameters(), lr=0.01)

    def step(x):
        optimiser.zero_grad()
        value = loss(model, x)
        value.backward()
        if before_update:
            before_update(model)
        optimiser.step()
        return value.detach()

    return SimpleNamespace(step=step, model=model, optimiser=optimiser, **extra)


def _observed(program, result, arguments):
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if model := getattr(program, "model", None):
        tensors += [*model.parameters(), *model.buffers()]
    if optimiser := getattr(program, "optimiser", None):
        tensors += [x for state in optimiser.state.values() for x in state.values() if isinstance(x, torch.Tensor)]
    return {
        "result": result,
        "values": [x.detach().clone() for x in tensors],
        "grads": [torch.tensor([]) if x.grad is None else x.grad.clone() for x in tensors],
        "versions and flags": [(x._version, x.requires_grad) for x in tensors],
        "generator": torch.get_rng_state(),
    }


def _history(program, calls, arguments, between):
    history = []
    for call in range(calls):
        if between:
            between(program, call)
        given = arguments(call)
        history.append(_observed(program, program.step(*given), given))
    return history


def compare(build, calls=6, hits=None, arguments=lambda call: [points(call)], between=None, warning=None):
    """Gives the compiled program. By default, all calls but the first must be hits, or none if there is a `warning`."""
    torch.manual_seed(0)
    expected = _history(build(), calls, arguments, between)
    torch.manual_seed(0)
    program, native_calls = build(), sj.counters().native_calls
    program.step = stagejit.torch.compile(program.step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = _history(program, calls, arguments, between)
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10, equal_nan=True)
    info = program.step.jit_debug_info()
    messages = [str(x.message) for x in caught if "runs eagerly" in str(x.message)]
    assert len(messages) == bool(warning), (messages, info)
    if warning:
        assert warning in messages[0]
        assert ".py:" in messages[0].partition("runs eagerly")[2]
        assert "fallback to eager" in info
    assert program.step.hits == (hits if hits is not None else 0 if warning else calls - 1), info
    program.native_calls = sj.counters().native_calls - native_calls
    assert program.native_calls >= program.step.hits
    return program
