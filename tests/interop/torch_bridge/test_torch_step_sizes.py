"""A step whose arguments change in size gets one trace for all sizes, where it can."""

from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from step_harness import compare, network, points, slope_loss, training
from torch import nn

import stagejit.torch

WHOLE = int  # under this name, only the comparison with a real run can notice a test for it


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
    ("factor", "reason"),
    [
        (lambda x: sum(range(len(x))), "as a plain number"),
        (lambda x: 1 + (x[0] < 99).tolist()[0], "needs the values of a tensor"),
        (lambda x: 1 + isinstance(SimpleNamespace(count=len(x)).count, WHOLE), "another path"),
    ],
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


def masked_residual(model, x):
    x = x.detach().requires_grad_()
    inside, values = x[:, 0] > -0.5, x.new_zeros(len(x), 1)
    values[inside] = model(x[inside])
    (slope,) = torch.autograd.grad(values.sum(), x, create_graph=True)
    return slope.square().mean() + (values[inside] - x[inside][:, :1]).square().mean()


def neighbour_energy(model, x):
    start, end = ((x[:, None] - x).square().sum(-1) < 2).triu(1).nonzero().T
    return slope_loss(model, x[start] - x[end])


def many_rows(call):
    return [points(call, (20, 29, 25, 17, 36, 40, 27, 33)[call])]


SERVED_BY_ONE_TRACE = {
    "len": lambda model, x: slope_loss(model, x * torch.ones(len(x), 1)) / len(x) ** 0.5,
    "branch": lambda model, x: slope_loss(model, x) * (2 if x.abs().max() < 99 else 3),
    "number": lambda model, x: slope_loss(model, x) * int((x < 99).long().max()),
    "validation": lambda model, x: -torch.distributions.Normal(model(x), 1.0).log_prob(x).mean(),
    "mask": masked_residual,
    "neighbours": neighbour_energy,
    "masked_select": lambda model, x: model(x).masked_select(x[:, :1] > 0).square().mean(),
    "unique": lambda model, x: model(x).mean() * (4 * x[:, 0]).round().unique(return_counts=True)[1].double().std(),
}


@pytest.mark.parametrize("loss", SERVED_BY_ONE_TRACE.values(), ids=SERVED_BY_ONE_TRACE)
def test_lengths_values_and_sizes_from_data(loss):
    assert compare(lambda: training(loss=loss), 8, 6, many_rows).step.misses == 2


def test_a_mask_varies_while_the_arguments_keep_their_size():
    program = compare(lambda: training(loss=neighbour_energy), 8, 6, lambda call: [points(call, 20)])
    assert "as PyTorch ran them" not in program.step.jit_debug_info()


def test_a_mask_that_selects_one_row_or_none_undoes_the_call():
    def arguments(call):
        x = -points(call, 12).abs()
        x[: (5, 7, 6, 1, 0, 8)[call], 0] *= -1
        return [x]

    def loss(model, x):
        return model(x)[x[:, 0] > 0].square().sum()

    compare(lambda: training(network(nn.Dropout(), nn.BatchNorm1d(8)), loss, torch.optim.SGD), 6, 2, arguments)


def test_a_mask_that_is_written_to_between_its_uses():
    def loss(model, x):
        mask = x[:, 0] > 0
        first = model(x[mask]).sum()
        mask.logical_not_()
        return first * model(x[mask]).sum()

    compare(lambda: training(loss=loss), 8, 6, many_rows)


def test_a_value_that_a_symbolic_trace_assumed_changes():
    def loss(model, x):
        return slope_loss(model, x) * (2 if x[0, 0] > 0 else 3)

    def arguments(call):
        (x,) = many_rows(call)
        x[0, 0] = 1 if call < 4 else -1
        return [x]

    compare(lambda: training(loss=loss), 8, 4, arguments)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("by_engine", [False, True])
def test_layers_whose_formulas_need_plain_sizes(is_training, by_engine):
    def loss(model, x):
        value = slope_loss(lambda x: model(x).abs(), x)
        if by_engine:
            value.register_hook(lambda gradient: gradient)
        return value

    def build():
        model = network(nn.BatchNorm1d(8), nn.Linear(8, 16), nn.GLU())
        nn.init.uniform_(model[1].weight)
        return training(model.train(is_training), loss, torch.optim.SGD)

    assert ("as PyTorch ran them" in compare(build, 8, 6, rows).step.jit_debug_info()) == by_engine


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 8), nn.Linear(4, 1)

    def forward(self, x, repeats: int = 2, scale: float | None = None):
        shape = list(x.shape[:-1])
        shape.append(2)
        hidden = self.first(x).reshape(shape + [4])  # noqa: RUF005, since TorchScript has no unpacking
        for count in range(repeats):
            hidden = torch.sin(hidden) * (count + 1)
        if scale is not None:
            hidden = hidden * scale
        if len(x) > 99:
            raise ValueError("too many rows")
        left, right = hidden.unbind(1)
        return self.last(torch.einsum("ij,ij->ij", left, right)) / x.size(0) + torch.ones(len(x), 1, dtype=x.dtype)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_serves_all_sizes_and_takes_our_derivative_rules():
    def loss(model, x):
        return slope_loss(model, x) + model(x, 1, scale=0.5).sum()

    program = compare(lambda: training(torch.jit.script(Scripted().double()), loss), 8, 6, rows)
    assert "as PyTorch ran them" not in program.step.jit_debug_info()
    with pytest.raises(torch.jit.Error, match="too many rows"):
        program.step(points(0, 100))


def test_a_call_with_a_wrong_shape_leaves_the_other_sizes_free():
    model = network()
    step = stagejit.torch.compile(lambda x: model(x).detach())
    step(points())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        step(torch.ones(5, 3).double())
    for call in range(8):
        torch.testing.assert_close(step(*rows(call)), model(*rows(call)).detach())
    assert step.hits >= 6


def test_a_rehearsal_guards_what_an_idle_hook_reads():
    def build():
        options = SimpleNamespace(scale=None)

        def unpack(saved):
            return saved if options.scale is None else saved * options.scale

        def loss(model, x):
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
                return model(x).sum()

        return training(loss=loss, options=options)

    compare(build, 5, 1, rows, lambda program, call: setattr(program.options, "scale", 2.0 if call > 2 else None))


def test_a_comparison_of_sizes_gives_a_real_bool():
    def scaled(x, is_large):
        return x * 2 if is_large is True else x + 1

    compare(lambda: SimpleNamespace(step=lambda x: scaled(x, len(x) > 8)), 6, 3, rows)


def test_a_step_that_returns_a_count_and_its_batch_size():
    def build():
        program = training()
        update = program.step

        def step(x):
            loss = update(x)
            correct = (x > 0).sum().item()
            return loss.item(), correct, (-x[:, 0] > x[:, 1]).sum().item(), len(x), 3

        program.step = step
        return program

    compare(build, 5, 3, rows)
    step = stagejit.torch.compile(lambda x: {"count": x.argmax().item()})
    assert [type(step(points(call))["count"]) for call in range(2)] == [int, int]
