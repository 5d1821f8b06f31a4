"""A step that calls TorchScript gets TorchScript's results, although the recording interprets it in Python."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from step_harness import compare, points
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def rows(call):
    return [points(call, (4, 9, 5, 7)[call])]


def arithmetic(x):
    state = x.size(1)
    for _ in range(3):
        state = state * 6364136223846793005 + 1442695040888963407
    zero = float(x.size(1) - 2)
    return x * (state % 1000) + (zero + 2.0) // 0.1, x * (1.0 / zero), x * (1.5 % zero)


def sizes(x):
    if x.dim() != 2:
        raise ValueError(f"expected 2 axes, not {x.dim()}")
    return x / float(max(x.size(0), 1)) + (1 if x.shape == [99, 2] else 2)


def literals(x):
    y = x * torch.tensor([[1, 2]]) + torch.tensor(0.1, dtype=torch.float32)
    y[y > 0] = 0.5
    return y, torch.tensor(x.size(0))


def warns(x):
    warnings.warn("only a note")  # noqa: B028
    return x * 2


def copies_a_list(x):
    first = [1, 2]
    second = first.copy()
    second.append(3)
    return x * len(first) * len(second)


@pytest.mark.filterwarnings("ignore:only a note")
@pytest.mark.parametrize("function", [arithmetic, sizes, literals, warns, copies_a_list])
def test_a_function(function):
    script = torch.jit.script(function)
    compare(lambda: SimpleNamespace(step=lambda x: script(x)), 4, 2, rows)


def test_a_traced_function_that_uses_a_size():
    script = torch.jit.trace(lambda x: x.view(x.size(0), 1, 2).sum(1), points())
    compare(lambda: SimpleNamespace(step=lambda x: script(x)), 4, 2, rows)


class Options:
    def __init__(self, scale: float):
        self.scale = scale


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = Options(1.0)

    def forward(self, x):
        return x * self.options.scale


def test_an_attribute_that_is_an_object():
    def build():
        model = torch.jit.script(Configured())
        return SimpleNamespace(step=lambda x: model(x), model=model)

    torch.jit.script(Options)
    compare(build, 4, 2, between=lambda program, call: setattr(program.model, "options", Options(1.0 + call // 2)))


class Growing(nn.Module):
    log: tuple[list[int], int]

    def __init__(self):
        super().__init__()
        self.log = ([1], 0)

    def forward(self, x):
        self.log[0].append(1)
        return x * len(self.log[0])


def test_a_list_inside_an_attribute():
    def build():
        model = torch.jit.script(Growing())
        return SimpleNamespace(step=lambda x: model(x))

    compare(build, 4, warning="changes Python state")
