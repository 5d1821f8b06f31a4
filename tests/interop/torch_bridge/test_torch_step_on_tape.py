"""A loss function or a module from `stagejit.torch.compile` gives results that PyTorch's tape can differentiate."""

import copy
import os
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch_process
from step_harness import compare, network, points, slope_loss
from torch import nn

import stagejit as sj
import stagejit.torch


def derivatives(value, inputs, orders=3):
    found = [value]
    for _ in range(orders):
        gradients = torch.autograd.grad(found[-1], inputs, create_graph=True, materialize_grads=True)
        found += [*gradients, sum(x.sin().sum() for x in gradients)]
    return found


@pytest.mark.parametrize(("middle", "orders"), [([nn.SiLU()], 3), ([nn.BatchNorm1d(8)], 2)])
def test_a_module_to_higher_orders(middle, orders):
    model = network(*middle)
    compiled = stagejit.torch.compile(copy.deepcopy(model))
    calls = sj.counters().native_calls
    for call in range(5):
        x = points(call).requires_grad_()
        expected, found = (
            derivatives(each.train(call < 3)(2 * x).square().sum(), [x, *each.parameters()], orders)
            for each in (model, compiled)
        )
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(compiled.state_dict(), model.state_dict())
    assert compiled.hits == 3
    assert sj.counters().native_calls >= calls + 3 * (1 + orders)


class Scaled(nn.Sequential):
    """It has state that only its own methods convert and load."""

    def __init__(self):
        super().__init__(nn.Linear(2, 1))
        self.scale = torch.ones(1)

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def _apply(self, fn, recurse=True):
        self.scale = fn(self.scale)
        return super()._apply(fn, recurse)

    def forward(self, x):
        return self[0](x) * self.scale


def test_a_compiled_module_passes_everything_on_to_the_original():
    compiled = stagejit.torch.compile(module := Scaled())
    parent, visited = nn.Sequential(compiled), []
    parent.load_state_dict({**parent.state_dict(), "0._extra_state": torch.tensor([3.0])})
    parent.double().apply(visited.append)
    torch.testing.assert_close(module.scale, torch.tensor([3.0], dtype=torch.float64))
    assert visited == [module[0], module, parent]
    module.eval()
    assert not compiled.training
    assert (len(compiled), list(compiled)) == (1, [module[0]])
    for call in range(2):
        torch.testing.assert_close(parent(points(call)), module(points(call)))
    assert compiled.hits == 1
    del compiled.scale
    assert not hasattr(module, "scale")


def test_parametrizing_a_compiled_module_is_refused():
    with pytest.raises(TypeError, match="before you compile"):
        nn.utils.parametrizations.weight_norm(stagejit.torch.compile(nn.Linear(2, 1)))


def test_a_loss_with_inner_gradients():
    model = network()

    def loss(x):
        x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean(), slope.detach()

    compiled = stagejit.torch.compile(loss)
    for call in range(3):
        results = []
        for each in (loss, compiled):
            value, slope = each(x := points(call))
            assert not slope.requires_grad
            results.append([slope, *derivatives(value, [x, *model[0].parameters()], 2)])
        torch.testing.assert_close(*results)
    assert compiled.hits == 2


def test_a_result_and_an_argument_may_be_written_to_before_the_backward_pass():
    weight = nn.Parameter(points(9))
    compiled = stagejit.torch.compile(lambda x: (weight * (x + 1)).sin() * 2)
    for call in range(3):
        y = compiled(x := points(call))
        y += 1
        x.zero_()
        (found,) = torch.autograd.grad(y.sum(), weight)
        torch.testing.assert_close(found, 2 * (points(call) + 1) * (weight * (points(call) + 1)).cos())
    assert compiled.hits == 2


def test_verify_takes_a_module_and_a_loss():
    model = network().float()
    assert sj.verify(stagejit.torch.compile(model), [points().float()]).nderivs == 2
    assert sj.verify(stagejit.torch.compile(partial(slope_loss, network())), [points()], nderivs=1).nderivs == 1


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = network()

    def forward(self, x):
        return slope_loss(self.model, x)


def trained(loss, rows):
    optimiser = torch.optim.SGD(loss.parameters(), lr=0.1)
    for call in range(4):
        optimiser.zero_grad()
        loss(points(call)[rows]).backward()
        optimiser.step()
    return list(loss.parameters())


def train_one_rank(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    compiled = stagejit.torch.compile(Loss())
    found = trained(nn.parallel.DistributedDataParallel(compiled), slice(3 * rank, 3 * rank + 3))
    torch.testing.assert_close(found, trained(Loss(), slice(None)))
    assert compiled.hits == 3
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ranks_train_to_one_process_result(tmp_path):
    torch.multiprocessing.start_processes(
        train_one_rank, (tmp_path / "store",), nprocs=2, start_method=torch_process.START_METHOD
    )


def both(model, x):
    y = model(x)
    return y, y.sum()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (both, "one result is computed from another"),
        (lambda model, x: Doubled.apply(model(x)), "DoubledBackward"),
        (lambda model, x: model(x).logcumsumexp(0), "aten.logcumsumexp"),
    ],
)
def test_what_our_rules_cannot_differentiate(fn, reason):
    compare(lambda: SimpleNamespace(step=partial(fn, network())), warning=reason)


def test_a_compiled_loss_inside_a_compiled_step():
    def build():
        model = network()
        loss = stagejit.torch.compile(partial(slope_loss, model))

        def step(x):
            model.zero_grad()
            loss(x).backward()

        return SimpleNamespace(step=step, model=model, loss=loss)

    def between(program, call):
        program.model[1] = nn.Sigmoid() if call == 3 else program.model[1]

    compare(build, hits=4, between=between)
