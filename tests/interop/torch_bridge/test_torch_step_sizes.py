"""A step whose arguments change in size gets one trace for all sizes, where it can."""

from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from step_harness import compare, network, points, slope_loss, training
from torch import nn

import stagejit.torch


def rows(call):
    return [points(call, (4, 9, 5, 17, 6, 40, 7, 3)[call])]


@pytest.mark.parametrize("middle", [list, lambda: [nn.Dropout(0.3), nn.GELU()]])
def test_rows(middle):
    program = compare(lambda: training(network(*middle()), optimiser=torch.optim.SGD), 8, 6, rows)
    assert program.step.misses == 2
    assert program.step.profile(points(0, 11)).flops > 0


def test_atoms_and_edges():
    def loss(model, batch):
        positions, (start, end) = batch[0].detach().requires_grad_(), batch[1]
        messages = model(positions[start] - positions[end])
        energies = messages.new_zeros(positions.shape[0], 1).index_add_(0, end, messages).tanh()
        (slope,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
        return slope.square().sum() / positions.shape[0]

    def arguments(call):
        atoms, edges = [(5, 12), (6, 12), (7, 7), (8, 20), (4, 9), (11, 30), (9, 9), (5, 5)][call]
        return [(points(call, atoms), torch.randint(atoms, (2, edges)))]

    compare(lambda: training(loss=loss), 8, 4, arguments)


def test_a_branch_on_a_size_is_guarded():
    def loss(model, x):
        return slope_loss(model, x[: x.shape[0] // 2 + 1]) * (2 if x.shape[0] > 8 else x.shape[0])

    compare(lambda: training(loss=loss), 8, 5, rows)


def test_one_row_has_its_own_trace():
    compare(training, 6, 3, lambda call: [points(call, (4, 5, 1, 1, 6, 7)[call])])


@pytest.mark.parametrize(
    ("factor", "reason"), [(len, "as a plain number"), (lambda x: 1 + bool(x.abs().sum() > 0), "__bool__")]
)
def test_a_failed_rehearsal_changes_nothing(factor, reason):
    def loss(model, x):
        return slope_loss(model, x) * factor(x)

    def build():
        return training(network(nn.BatchNorm1d(8), nn.Dropout()), loss, torch.optim.SGD)

    program = compare(build, 6, 3, lambda call: rows(call % 3))
    assert reason in program.step.jit_debug_info()


def test_a_rehearsal_takes_back_its_changes_to_python_state():
    def build():
        log = []

        def step(x):
            if x.shape[0] > 8:
                log.append(x.sum())
            return 2 * x

        return SimpleNamespace(step=step, log=log)

    program = compare(build, 3, 0, rows)
    assert [x.item() for x in program.log] == [rows(1)[0].sum().item()]


def test_a_rehearsal_leaves_no_fake_tensor_in_a_cache():
    def build():
        ramp = cache(lambda count: torch.arange(count))
        return SimpleNamespace(step=lambda x: x[:4, 0] * ramp(5 if x.shape[0] > 8 else 4)[:4])

    compare(build, 6, 2, lambda call: rows(call // 3))


def test_a_differentiable_loss():
    model = network()
    compiled = stagejit.torch.compile(loss := partial(slope_loss, model))
    for call in range(5):
        found, expected = (torch.autograd.grad(each(*rows(call)), model[0].weight) for each in (compiled, loss))
        torch.testing.assert_close(found, expected)
    assert (compiled.hits, compiled.misses) == (3, 2)
