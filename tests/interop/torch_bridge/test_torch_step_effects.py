"""Schedulers, errors halfway, and what else a replay must leave exactly as eager code does."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from step_harness import compare, network, points, training
from torch import nn
from torch.optim import lr_scheduler

import stagejit as sj
import stagejit.torch

SCHEDULERS = {
    "step": lambda optimiser: lr_scheduler.StepLR(optimiser, 2, 0.5),
    "lambda": lambda optimiser: lr_scheduler.LambdaLR(optimiser, lambda count: 1 / (1 + count)),
    "cycle": lambda optimiser: lr_scheduler.OneCycleLR(optimiser, 0.1, 20),
    "sequence": lambda optimiser: lr_scheduler.SequentialLR(
        optimiser, [lr_scheduler.LinearLR(optimiser), lr_scheduler.CosineAnnealingWarmRestarts(optimiser, 2)], [3]
    ),
}


def scheduled(make, after=lambda scheduler: None):
    program = training()
    update, scheduler = program.step, make(program.optimiser)

    def step(x):
        loss = update(x)
        scheduler.step()
        return loss, after(scheduler) or 0

    program.step, program.scheduler = step, scheduler
    return program


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_inside_the_step(make):
    program = compare(lambda: scheduled(make), 8, 6, lambda call: [points(call, 4 + call)])
    assert program.scheduler.last_epoch == 8


@pytest.mark.parametrize(
    ("read", "warning"),
    [
        (lambda scheduler: scheduler.get_last_lr()[0], "scheduler's state"),
        (lambda scheduler: scheduler.last_epoch, "last_epoch"),
        (lambda scheduler: scheduler.optimizer.param_groups[0]["lr"], "Python state"),
    ],
)
def test_a_step_that_reads_its_scheduler(read, warning):
    compare(lambda: scheduled(SCHEDULERS["lambda"], read), warning=warning)


@pytest.mark.parametrize(
    "read", [lambda scheduler: scheduler.optimizer.param_groups[0]["lr"], lambda scheduler: scheduler._last_lr[0]]
)
def test_a_step_that_reads_a_learning_rate_before_it_first_drops(read):
    compare(lambda: scheduled(lambda optimiser: lr_scheduler.StepLR(optimiser, 4), read), warning="steps a scheduler")


def test_verify_leaves_the_scheduler_where_it_was():
    program = scheduled(SCHEDULERS["step"])
    sj.verify(stagejit.torch.compile(program.step), (points(),))
    assert program.scheduler.last_epoch == 0


def test_an_error_after_a_write_reaches_the_steps_own_handler():
    def build():
        model = network(nn.BatchNorm1d(8))

        def step(x, matrix):
            total = model(x).detach().sum()
            try:
                return torch.linalg.cholesky(matrix + 0 * total).sum()
            except RuntimeError:
                return total

        return SimpleNamespace(step=step, model=model)

    compare(build, 5, 3, lambda call: [points(call), torch.eye(2).double() * (-1 if call == 3 else 1)])


def test_equal_keys_of_other_types_have_their_own_traces():
    step = stagejit.torch.compile(lambda table: torch.arange(2) * next(iter(table)))
    assert [step({key: 0}).dtype for key in (1, 1, 1.0)] == [torch.int64, torch.int64, torch.float32]
    assert step.hits == 1


def test_a_returned_view_shares_its_bases_version_counter():
    table = torch.zeros(2, 2)
    step = stagejit.torch.compile(lambda x: table.add_(x).unbind()[1][:1])
    for _ in range(3):
        view, version = step(torch.ones(2, 2)), table._version
        view.mul_(2)
        assert table._version == version + 1
    assert (step.hits, table.tolist()) == (2, [[3, 3], [14, 3]])


def test_a_result_that_outlives_the_steps_backward_pass():
    weight = torch.zeros(2, requires_grad=True)

    @stagejit.torch.compile
    def step(x):
        shifted = weight + x
        shifted.sin().sum().backward()
        return shifted

    with pytest.warns(RuntimeWarning, match="differentiated a second time"):
        for _ in range(3):
            step(torch.zeros(2)).sum().backward()
    assert weight.grad.tolist() == [6, 6]


def test_the_cpu_as_the_default_device():
    with torch.device("cpu"):
        compare(training, 6, 4, lambda call: [points(call, 4 + call)])


@stagejit.torch.compile
def decorated(x):
    return x + 1


def test_a_decorated_step_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def _another_namespace(settings):
    settings.__dict__ = {**vars(settings), "scale": 5.0}


CHANGES = {
    "attribute": lambda settings: setattr(settings, "scale", 5.0),
    "new attribute": lambda settings: setattr(settings, "shift", 1.0),
    "namespace": _another_namespace,
    "item": lambda settings: settings.terms.__setitem__(0, 7.0),
    "length": lambda settings: settings.terms.append(7.0),
    "key": lambda settings: settings.weights.update(other=2.0),
    "order": lambda settings: settings.weights.update(first=settings.weights.pop("first")),
    "empty": lambda settings: settings.extra.add(3.0),
    "inside a tuple": lambda settings: settings.nested[0].append(4.0),
}


class Settings:
    def __init__(self):
        self.scale, self.terms, self.extra, self.nested = 2.0, [1.0], set(), ([1.0],)
        self.weights = {"first": 1.0, "second": 3.0}

    def factor(self):
        total = sum(self.terms) + sum(self.extra) + sum(self.nested[0]) + getattr(self, "shift", 0)
        return self.scale * total + sum(at * x for at, x in enumerate(self.weights.values()))


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_kind_of_change_to_captured_state_is_noticed(change):
    def build():
        settings = Settings()
        return SimpleNamespace(step=lambda x: x * settings.factor(), settings=settings)

    compare(build, 5, 3, between=lambda program, call: call == 3 and change(program.settings))


def test_an_equal_container_needs_no_new_trace():
    def build():
        settings = Settings()
        return SimpleNamespace(step=lambda x: x * settings.factor(), settings=settings)

    compare(build, between=lambda program, call: setattr(program.settings, "terms", [1.0]))
