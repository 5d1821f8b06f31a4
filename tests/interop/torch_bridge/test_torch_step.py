"""`stagejit.torch.compile` replays a whole step, with every effect that eager PyTorch has."""

import copy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from step_harness import compare, network, points, slope_loss, training
from torch import nn

import stagejit as sj
import stagejit.torch
from stagejit.errors import TracingError
from stagejit.interop.torch.operators import LOWERINGS

OPTIMISERS = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": torch.optim.Adam,
    "adam with decay": partial(torch.optim.Adam, weight_decay=0.1, maximize=True),
    "amsgrad": partial(torch.optim.Adam, amsgrad=True),
    "adamw": torch.optim.AdamW,
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "rmsprop": torch.optim.RMSprop,
    "adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_hit_is_one_native_call(name):
    program = compare(lambda: training(optimiser=OPTIMISERS[name]))
    assert (program.step.misses, program.native_calls) == (1, 5)
    assert "compiled: 100%" in program.step.jit_debug_info()


def test_a_learning_rate_is_read_at_run_time():
    def build():
        program = training()
        program.scheduler = torch.optim.lr_scheduler.ExponentialLR(program.optimiser, 0.5)
        return program

    compare(build, between=lambda program, call: call and program.scheduler.step())


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping(clip, foreach):
    compare(lambda: training(before_update=lambda model: clip(model.parameters(), 0.01, foreach=foreach)))


def test_buffers_and_draws_follow_train_and_eval():
    program = compare(
        lambda: training(network(nn.BatchNorm1d(8), nn.Dropout(0.3)), optimiser=torch.optim.SGD),
        calls=8,
        hits=6,
        between=lambda program, call: program.model.train(call % 4 < 2),
    )
    assert "it draws from PyTorch's generator" in program.step.jit_debug_info()


def test_a_step_may_set_the_mode_itself():
    def loss(model, x):
        return slope_loss(model.train(), x)

    program = compare(lambda: training(network(nn.Dropout()), loss), between=lambda program, _: program.model.eval())
    assert program.model[1].training


def test_draws_from_several_generators():
    def build():
        generator = torch.Generator().manual_seed(3)

        def loss(model, x):
            noise = torch.randn_like(x * 2) + torch.rand(x.shape, generator=generator, dtype=x.dtype)
            return slope_loss(model, (x + noise)[torch.randperm(len(x))[:4]])

        return training(loss=loss)

    assert compare(build).native_calls == 5


def test_freezing_a_parameter():
    compare(training, hits=4, between=lambda program, call: program.model[0].weight.requires_grad_(call not in (2, 3)))


def test_replacing_a_parameters_data_or_a_layer():
    def between(program, call):
        if call == 2:
            program.model[0].bias.data = torch.ones(8, dtype=torch.float64)
        if call == 3:
            program.model[1] = nn.Sigmoid()

    compare(training, hits=4, between=between)


def test_a_hook_on_all_modules():
    def between(program, call):
        if call == 2:
            program.hook = nn.modules.module.register_module_forward_hook(lambda module, x, y: 2 * y)
        if call == 4:
            program.hook.remove()

    compare(training, hits=4, between=between)


def test_captured_numbers_and_arrays():
    def build():
        settings, shift = SimpleNamespace(scale=1.0), np.zeros(2)

        def loss(model, x):
            return settings.scale * slope_loss(model, x + torch.as_tensor(shift))

        return training(loss=loss, settings=settings, shift=shift)

    def between(program, call):
        program.settings.scale, program.shift[0] = 1.0 + (call >= 2), call >= 4

    compare(build, hits=3, between=between)


def test_gradients_accumulate_over_calls():
    def build():
        model = network()

        def step(x):
            slope_loss(model, x).backward()
            slope_loss(model, 2 * x).backward()

        return SimpleNamespace(step=step, model=model)

    compare(build, hits=4, between=lambda program, call: call == 3 and program.model.zero_grad())


def test_an_update_by_hand_with_a_moving_average():
    def build():
        model = network()
        model.register_buffer("average", torch.zeros(8, 2, dtype=torch.float64))

        def step(x):
            gradients = torch.autograd.grad(slope_loss(model, x), list(model.parameters()))
            with torch.no_grad():
                for parameter, gradient in zip(model.parameters(), gradients):
                    parameter -= 0.1 * gradient
            model.average.data.lerp_(model[0].weight.data, 0.1)
            model.average[0].zero_()

        return SimpleNamespace(step=step, model=model)

    compare(build)


def test_two_optimisers_in_turn():
    def build():
        model = nn.ModuleList([nn.Linear(2, 2).double(), network()])
        maker, critic = model
        first, second = (torch.optim.Adam(x.parameters(), lr=0.01) for x in (critic, maker))

        def step(x):
            fake = maker(x).tanh()
            first.zero_grad()
            slope_loss(critic, fake).backward()
            first.step()
            second.zero_grad()
            critic(fake).mean().backward()
            second.step()

        return SimpleNamespace(step=step, model=model)

    compare(build)


def test_effects_on_arguments():
    def step(x, y):
        x.requires_grad_()
        (x.sin() * y).sum().backward()
        y[:, 0] += 1
        return y, x.grad

    compare(lambda: SimpleNamespace(step=step), arguments=lambda call: [points(call), points(call + 9)])


def test_arguments_that_come_to_share_memory():
    def step(x, y):
        x.mul_(2)
        return x + y

    def arguments(call):
        x = points(call)
        return [x, [points(9), points(9), x, x, x.view(6, 2), points(9)][call]]

    compare(lambda: SimpleNamespace(step=step), hits=3, arguments=arguments, warning="shares its memory")


def test_a_failed_branch_undoes_draws_and_writes():
    def loss(model, x):
        value = slope_loss(model, x)
        return 2 * value if (x[0, 0] + 0 * value.detach()).logcumsumexp(0) > 2 else value

    def arguments(call):
        x = points(call)
        x[0, 0] = 3.0 * (call % 2)
        return [x]

    model = partial(network, nn.BatchNorm1d(8), nn.Dropout())
    compare(lambda: training(copy.deepcopy(model()), loss, torch.optim.SGD), hits=4, arguments=arguments)


def test_a_size_that_depends_on_data():
    def arguments(call):
        x = points(call).abs()
        x[: 2 + call % 2] *= -1
        return [x]

    program = compare(lambda: training(loss=lambda m, x: slope_loss(m, x[x[:, 0] > 0])), hits=4, arguments=arguments)
    assert "in PyTorch: aten.nonzero" in program.step.jit_debug_info()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(model, x):
    y = model(x)
    y.register_hook(lambda gradient: 3 * gradient)
    return y.square().sum()


def by_a_clone(model, x):
    x = model(x)
    y = x.clone()
    (slope,) = torch.autograd.grad((x * y.view(6, 1) ** 2).sum(), y, create_graph=True)
    return slope.square().sum()


def written_behind_autograd(model, x):
    y = model(x).exp()
    y.data.mul_(2)
    return y.sum()


def in_place(model, x):
    y = torch.zeros(6, 2, dtype=x.dtype)
    y[:, :1] = model(x)
    y[1:] *= x[1:]
    return torch.stack([y, y.tanh()]).square().sum()


def scripted(x):
    return (x * x.sigmoid() + 1).tanh()


SCRIPT = torch.jit.trace(scripted, points())
LOSSES = {
    "function": lambda model, x: Reversal.apply(model(x)).square().sum(),
    "hook": hooked,
    "clone": by_a_clone,
    "data": written_behind_autograd,
    "in place": in_place,
    "repeated index": lambda model, x: x[:, :1].index_put((torch.tensor([1, 1]),), model(x)[:2]).square().sum(),
    "unknown operator": lambda model, x: slope_loss(lambda x: model(x).logcumsumexp(0), x),
    "func": lambda model, x: torch.func.vmap(torch.func.hessian(lambda x: model(x).sum()))(x).square().sum(),
    "batched": lambda model, x: torch.autograd.functional.jacobian(model, x, True, vectorize=True).square().sum(),
    "script": lambda model, x: slope_loss(lambda x: SCRIPT(model(x)), x),
    "hessian": lambda model, x: torch.autograd.functional.hessian(lambda x: model(x).sum(), x[0], True).square().sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_kinds_of_loss(name):
    compare(lambda: training(loss=LOSSES[name]))


def test_a_third_derivative_of_layer_norm_is_pytorchs():
    def loss(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0].square().sum()

    program = compare(lambda: training(network(nn.LayerNorm(8)), loss, torch.optim.SGD), calls=3)
    assert "as PyTorch ran them" in program.step.jit_debug_info()


def test_verify_takes_a_step_and_changes_nothing():
    program = training()
    before = copy.deepcopy(program.model.state_dict())
    report = sj.verify(stagejit.torch.compile(program.step), [points()])
    assert report.nderivs == 0
    assert not program.optimiser.state
    assert len(program.optimiser.param_groups[0]["params"]) == 4
    assert all(x.grad is None for x in program.model.parameters())
    torch.testing.assert_close(program.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_verify_allows_for_rounding_in_a_returned_number(dtype):
    torch.manual_seed(0)
    inner = training(network().to(dtype)).step
    sj.verify(stagejit.torch.compile(lambda x: inner(x).item()), [points(0, 50).to(dtype)])


def test_verify_finds_a_wrong_gradient_in_a_step(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.tanh.default, lambda out, x: np.tanh(x.detach()) + (x - x.detach()))
    program = training(loss=lambda model, x: model(x).square().sum())
    with pytest.raises(sj.VerificationError, match="grad"):
        sj.verify(stagejit.torch.compile(program.step), [points()])


def test_a_scripted_module_is_guarded():
    def build():
        return training(torch.jit.script(network(nn.Dropout())))

    compare(build, hits=4, between=lambda program, call: program.model.train(call < 3))


def test_inner_gradients_get_a_choice_of_mode():
    def loss(model, x):
        x = x.detach().requires_grad_()
        u, total = model(x), 0
        for k in range(3):
            (slope,) = torch.autograd.grad(u[:, k].sum(), x, create_graph=True)
            for i in range(2):
                total = total + torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] * (k + 1)
        return total.square().mean()

    def build():
        return training(
            nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)).double(), loss
        )

    program = compare(build, calls=3, arguments=lambda call: [points(call, 200)])
    assert "forward mode" in program.step.jit_debug_info()


def test_a_returned_number_needs_no_guard():
    def build():
        program = training()
        inner = program.step

        def step(x):
            loss = inner(x)
            half = (loss / 2).item()
            return {"loss": loss.item(), "twice": float(2 * loss), "half": half}

        program.step = step
        return program

    compare(build)


def test_a_closure_for_lbfgs():
    def fitted(wrap):
        torch.manual_seed(0)
        model, x = network(), points()
        optimiser = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")

        @wrap
        def closure():
            optimiser.zero_grad()
            loss = slope_loss(model, x)
            loss.backward()
            return loss

        optimiser.step(closure)
        return list(model.parameters()), closure

    (expected, _), (found, closure) = fitted(lambda fn: fn), fitted(stagejit.torch.compile)
    torch.testing.assert_close(found, expected)
    assert closure.hits >= 4
    with pytest.raises(RuntimeError, match="second time"):
        closure().backward()


def test_an_index_out_of_range_is_pytorchs_error():
    step = stagejit.torch.compile(lambda x, index: x[index].sum())
    for _ in range(2):
        step(points(), torch.tensor([1]))
    with pytest.raises(IndexError, match="out of bounds for dimension"):
        step(points(), torch.tensor([7]))
    assert step.hits == 1


def test_a_listing_and_a_profile_change_nothing():
    program = training()
    step = stagejit.torch.compile(program.step)
    with pytest.raises(TracingError, match="call the step first"):
        step.graph_for(points())
    step(points())
    before = copy.deepcopy(program.model.state_dict())
    assert "matmul" in step.graph_for(points())
    assert step.profile(points()).flops > 0
    torch.testing.assert_close(program.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("holder", [lambda x: x.model[0].weight, lambda x: x.optimiser], ids=["parameter", "optimiser"])
def test_a_private_attribute_that_is_added_and_changed(holder):
    def build():
        program = training(loss=lambda model, x: model(x).sum() * getattr(tagged, "_scale", 1.0))
        tagged = holder(program)
        return program

    def between(program, call):
        if call in (2, 4):
            holder(program)._scale = -float(call)

    compare(build, hits=3, between=between)


def test_the_lengths_of_packed_sequences_are_guarded():
    def step(x, lengths):
        return 2 * nn.utils.rnn.pack_padded_sequence(x, lengths).data

    def arguments(call):
        return [points(call), torch.tensor([2 + call // 3, 1])]

    compare(lambda: SimpleNamespace(step=step), hits=4, arguments=arguments)


def test_a_hook_on_the_node_that_accumulates_a_gradient():
    def build():
        program = training(optimiser=torch.optim.SGD)
        program.node = torch.autograd.graph.get_gradient_edge(program.model[0].weight).node
        program.node.register_prehook(lambda gradients: (3 * gradients[0],))
        return program

    compare(build, calls=3)


def test_a_foreach_operator_raises_version_counters():
    def step(x, y):
        torch._foreach_lerp_([x], [y], 0.1)

    compare(lambda: SimpleNamespace(step=step), arguments=lambda call: [points(call), points(call + 9)])


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_adam_is_given_twice():
    compare(lambda: training(optimiser=lambda parameters, lr: torch.optim.Adam(2 * list(parameters), lr)), calls=3)


def is_listed(x):
    try:
        return len(x) in {5, 6}
    except TypeError:
        return False


def is_an_integer(value):
    return isinstance(value, int)


@pytest.mark.parametrize(
    "test",
    [
        lambda x: isinstance(x.shape[0], int),
        lambda x: is_an_integer(x.size(0)),
        lambda x: type(x) is torch.Tensor,
        lambda x: f"{x.shape[0]}".isdigit(),
        lambda x: len(x) is x.shape[1] + 3,
        is_listed,
    ],
)
def test_code_that_could_tell_a_rehearsal_from_a_call(test):
    def build():
        return SimpleNamespace(step=lambda x: x * (2 if test(x) else 3))

    program = compare(build, calls=4, hits=2, arguments=lambda call: [points(call, 4 + call // 2)])
    assert "the class or the text of a size" in program.step.jit_debug_info()


@torch.library.custom_op("stagejit_step_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


def keep_the_operand(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


sine.register_autograd(lambda ctx, gradient: gradient * ctx.saved_tensors[0].cos(), setup_context=keep_the_operand)


@pytest.mark.parametrize("operator", [sine, torch.ops.stagejit_step_tests.sine], ids=["definition", "overloads"])
def test_a_custom_operator_runs_in_pytorch(operator):
    program = compare(lambda: training(loss=lambda model, x: operator(model(x)).sum()), calls=3)
    assert "in PyTorch: stagejit_step_tests.sine" in program.step.jit_debug_info()


def test_the_dtype_of_a_gradient_is_guarded():
    def build():
        model = nn.Linear(2, 1, bias=False).double()
        return SimpleNamespace(step=lambda x: model.zero_grad() or model(x.round()).sum().backward(), model=model)

    def between(program, call):
        if call == 2:
            program.model.zero_grad()
            program.model.weight.grad_dtype = torch.float32

    compare(build, calls=4, hits=2, between=between)


def test_deepxde(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    dde = pytest.importorskip("deepxde")

    def build():
        line = dde.geometry.Interval(0, 1)
        ends = dde.icbc.DirichletBC(line, lambda x: np.sin(x), lambda _, on: on)
        problem = dde.data.PDE(line, lambda x, y: dde.grad.hessian(y, x) + y, ends, num_domain=16, num_boundary=2)
        model = dde.Model(problem, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal").double())
        model.compile("adam", lr=1e-3, verbose=0)
        x = problem.train_next_batch(None)[0].astype(np.float64)
        return training(model.net, lambda *_: model.outputs_losses_train(x, None, None)[1].sum())

    compare(build, hits=4)


def test_importing_stagejit_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, stagejit; assert 'torch' not in sys.modules"], check=True)
