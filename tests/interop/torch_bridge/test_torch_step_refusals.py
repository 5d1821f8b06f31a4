"""A step that can't be replayed runs eagerly, with one warning that gives the line and the reason."""

import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from step_harness import compare, points, slope_loss, training
from torch.utils.checkpoint import checkpoint

LATEST = None


def store_a_global(value):
    global LATEST
    LATEST = value


def seeded(value):
    torch.manual_seed(1)
    return value * torch.rand(())


def borrowed(value):
    array = np.ones(1)
    factor = torch.from_numpy(array)
    array[0] = 2
    return value * factor.sum()


AFTER_THE_LOSS = {
    "NumPy": lambda value, _: value * float(np.sin(value.detach().numpy())),
    "makes text": lambda value, _: f"{value:.3f}" and value,
    "it prints": lambda value, _: print("step") or value,
    "clock": lambda value, _: value * (time.time() > 0),
    "global generator of random": lambda value, _: value * (random.random() < 2),
    "seeds": lambda value, _: seeded(value),
    "ndarray": lambda value, _: borrowed(value),
    "LATEST": lambda value, _: store_a_global(value.detach()) or value,
    "log.history": lambda value, log: log.history.append(value.detach()) or value,
    "log.table": lambda value, log: log.table.update(last=value.detach()) or value,
    "retraced": lambda value, _: value / value.item(),
    "keeps being": lambda value, _: value * torch.tensor([value.detach()]).sum(),
    "being retraced": lambda value, _: value * torch.DoubleTensor([value.detach()]).sum(),
    "a value that Python reads": lambda value, _: value * value.reshape(1).tolist()[0],
}


@pytest.mark.parametrize("reason", AFTER_THE_LOSS)
def test_what_a_replay_could_not_repeat(reason):
    def build():
        log, after = SimpleNamespace(history=[], table={}), AFTER_THE_LOSS[reason]
        return training(loss=lambda model, x: after(slope_loss(model, x), log))

    compare(build, calls=10, warning=reason)


def test_counters_and_attributes_stay_up_to_date():
    def build():
        log, count = SimpleNamespace(), 0

        def step(x):
            nonlocal count
            count += 1
            log.last = x + 1

        return SimpleNamespace(step=step, log=log, count=lambda: count)

    program = compare(build, warning="it changes Python state")
    assert program.count() == 6
    assert torch.equal(program.log.last, points(5) + 1)


def test_an_attribute_that_is_only_written():
    def build():
        log = SimpleNamespace()

        def step(x):
            log.last = x + 1

        return SimpleNamespace(step=step)

    compare(build, warning="log.last")


def test_a_learning_rate_that_is_set_for_the_step_alone():
    def build():
        program = training()
        inner, (group,) = program.step, program.optimiser.param_groups

        def step(x):
            group["lr"] = 0.5
            inner(x)
            group["lr"] = 0.01

        program.step = step
        return program

    compare(build, warning="an optimiser's settings")


def test_a_branch_after_the_optimisers_step():
    def build():
        program = training()
        inner = program.step
        program.step = lambda x: bool(inner(x) > 1)
        return program

    compare(build, warning="after the optimiser's step")


def test_a_hook_that_is_added_to_a_parameter():
    def between(program, call):
        if call == 3:
            program.model[0].weight.register_hook(lambda gradient: 0 * gradient)

    compare(training, hits=2, between=between, warning="has a hook")


def test_a_tensor_that_no_operator_made():
    def loss(model, x):
        return slope_loss(model, x * torch.frombuffer(bytearray([1, 2]), dtype=torch.uint8))

    compare(lambda: training(loss=loss), warning="neither captured")


def test_a_changed_argument():
    def step(batch):
        batch["y"] = batch["x"] + 1

    compare(lambda: SimpleNamespace(step=step), arguments=lambda call: [{"x": points(call)}], warning="a dict")


def tagged(x, weight=2.0):
    x.weight = weight
    return x


def test_an_argument_with_attributes():
    def arguments(call):
        return [tagged(points(call), call) if call > 1 else points(call)]

    def step(x):
        return x * getattr(x, "weight", 1)

    compare(lambda: SimpleNamespace(step=step), hits=1, arguments=arguments, warning="attributes of its own")


def with_a_grad(x):
    x = x.clone().requires_grad_()
    x.sin().sum().backward()
    return x.requires_grad_(False)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: 2 * tagged(x), "attributes of its own"),
        (lambda x: tagged(2 * x), "a new tensor with"),
        (with_a_grad, "a new tensor with"),
        (lambda x: torch.nn.Parameter(2 * x, requires_grad=False), "a new Parameter"),
    ],
)
def test_what_a_tensor_carries_besides_its_values(step, reason):
    compare(lambda: SimpleNamespace(step=step), warning=reason)


def test_a_line_that_is_written_to_a_file(tmp_path):
    def step(x):
        file.write("step\n")
        return x + 1

    with open(tmp_path / "log", "w") as file:
        compare(lambda: SimpleNamespace(step=step), warning="writes to a file")
    assert (tmp_path / "log").read_text() == 12 * "step\n"


def test_a_setting_that_is_left_changed():
    def step(x):
        torch.backends.mkldnn.enabled = False
        return x + 1

    def between(program, call):
        torch.backends.mkldnn.enabled = True

    try:
        compare(lambda: SimpleNamespace(step=step), between=between, warning="settings changed")
    finally:
        torch.backends.mkldnn.enabled = True


@pytest.mark.parametrize("preserves", [False, True])
def test_checkpointing(preserves):
    def loss(model, x):
        return checkpoint(model, x, use_reentrant=False, preserve_rng_state=preserves).square().sum()

    compare(lambda: training(loss=loss), calls=3, warning="preserve_rng_state=False" if preserves else None)


def test_a_number_that_is_returned_and_also_used():
    def step(x):
        total = x.sum().item()
        y = x * total
        return y, total

    compare(lambda: SimpleNamespace(step=step), calls=10, warning="keeps being retraced")


def test_several_values_that_no_guard_can_follow():
    def build():
        both = [itertools.count(), itertools.count()]
        return SimpleNamespace(step=lambda x: x * sum(map(next, both)))

    compare(build, warning="the iterator")


def test_a_mask_that_changes_through_its_ndarray():
    def step(x):
        flags = np.arange(6) < 3
        mask = torch.from_numpy(flags)
        first = x[mask].sum()
        flags[:] = ~flags
        return first, x[mask].sum()

    compare(lambda: SimpleNamespace(step=step), 3, warning="changes a mask")


def test_an_ndarray_on_the_memory_that_a_step_writes_to():
    def build():
        highest = torch.zeros((), dtype=torch.float64)
        view = highest.numpy()

        def step(x):
            highest.clamp_(min=x.max())
            return x * float(view)

        return SimpleNamespace(step=step)

    compare(build, 4, arguments=lambda call: [torch.full((2,), call - 2.0).double()], warning="shares its memory")


def test_a_result_on_the_memory_of_an_ndarray():
    array = np.ones(3)
    compare(lambda: SimpleNamespace(step=lambda x: (x + 1, torch.from_numpy(array))), 3, warning="with an ndarray")
