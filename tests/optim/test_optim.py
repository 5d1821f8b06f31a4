"""SGD, Adam and L-BFGS against PyTorch's, eagerly and as whole compiled steps."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from extras import optional
from harness import assert_close, backends, hit, leaf, normal

import stagejit as sj
from stagejit.optim.line_search import Trial, strong_wolfe

torch = optional("torch")

X = normal(6, 3)
FIRST_ORDER = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.7, 0.5), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.1, "maximize": True}),
]


class Run:
    """One small problem in either library. Its last parameter never gets a gradient."""

    def __init__(self, library, name, dtype=np.float64, two_groups=False, **options):
        arrays = [x.astype(dtype) for x in (normal(3, 2), normal(2), np.array(0.7), normal(4))]
        self.params = [library.tensor(x, requires_grad=True) for x in arrays]
        groups = [{"params": self.params[:1], "lr": 0.05}, {"params": self.params[1:]}] if two_groups else self.params
        self.x, self.optimizer = library.tensor(X.astype(dtype)), getattr(library.optim, name)(groups, **options)

    def closure(self):
        w, b, c, _ = self.params
        self.optimizer.zero_grad()
        loss = ((c * (self.x @ w + b) - self.x[:, :2] ** 2) ** 2).mean() + 0.1 * (w**4).sum() + (c - 1) ** 2
        loss.backward()
        return loss

    def step(self):
        return self.optimizer.step(self.closure)

    def assert_matches(self, other, tolerance=1e-11):
        for ours, theirs in zip(self.params, other.params):
            assert ours.dtype == theirs.detach().numpy().dtype
            assert_close(ours, theirs.detach().numpy(), tolerance)


def schedule(run, index):
    """Changes every number that is in use, as a one-cycle policy does to some."""
    for group in run.optimizer.param_groups:
        for key in {"lr", "momentum", "weight_decay", "eps"} & set(group):
            group[key] *= 0.9
        if "betas" in group:
            group["betas"] = (0.9 - 0.01 * index, group["betas"][1])


@pytest.mark.parametrize(("name", "options"), FIRST_ORDER)
@pytest.mark.parametrize(("backend", "dtype"), [(None, np.float64), ("numpy", np.float32), ("cpu", np.float64)])
def test_scheduled_steps_match_pytorch_on_one_trace(name, options, backend, dtype):
    ours, theirs = (Run(library, name, dtype, two_groups=True, **options) for library in (sj, torch))
    step = sj.compile(ours.step, backend=backend) if backend else ours.step
    step(), theirs.step()
    for index in range(12):
        schedule(ours, index), schedule(theirs, index)
        if backend:
            with hit(step):
                loss = step()
        else:
            loss = step()
        assert loss.item() == pytest.approx(theirs.step().item(), rel=1e4 * float(np.finfo(dtype).eps))
    ours.assert_matches(theirs, 1e3 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("name", "options"), [*FIRST_ORDER[1::3], ("LBFGS", {"max_iter": 2, "history_size": 2})])
def test_a_float32_step_has_no_float64_which_jax_may_refuse(name, options):
    listing = str(sj.trace(Run(sj, name, np.float32, **options).step, ())[0])
    assert "float32" in listing
    assert "float64" not in listing


def test_a_whole_step_passes_verify():
    run = Run(sj, "Adam", lr=0.1)
    run.step()
    assert "verified" in str(sj.verify(sj.compile(lambda: run.step().detach(), nderivs=0), ()))


@backends
@pytest.mark.parametrize("given", [float, sj.tensor])
def test_a_compiled_step_may_set_and_read_its_own_rate(backend, given):
    ours, theirs = Run(sj, "Adam"), Run(torch, "Adam")

    @sj.compile(backend=backend)
    def step(lr):
        ours.optimizer.param_groups[0]["lr"] = lr
        ours.step()
        ours.optimizer.param_groups[0]["lr"] *= 0.5
        return ours.optimizer.param_groups[0]["lr"]

    rates = [0.1, 0.2, 0.3, 0.05, 0.0, 0.15]
    for lr in rates[:3]:
        step(given(lr))
    with hit(step, 3):
        assert [step(given(lr)).item() for lr in rates[3:]] == [0.025, 0.0, 0.075]
    for theirs.optimizer.param_groups[0]["lr"] in rates:
        theirs.step()
    ours.assert_matches(theirs)
    assert ours.optimizer.param_groups[0]["lr"] == 0.075


def test_a_tensor_given_as_the_rate_is_read_on_each_step():
    lr = sj.tensor(0.1)
    ours, theirs = Run(sj, "SGD", lr=lr), Run(torch, "SGD", lr=0.1)
    step = sj.compile(ours.step)
    step(), theirs.step()
    lr[...] = theirs.optimizer.param_groups[0]["lr"] = 0.02
    with hit(step):
        step(), theirs.step()
    ours.assert_matches(theirs)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("SGD", lambda run: run.optimizer.param_groups[0].update(momentum=0.5, dampening=0.5)),
        ("Adam", lambda run: run.optimizer.param_groups[0].update(weight_decay=1, maximize=True)),
        ("Adam", lambda run: run.optimizer.state.clear()),
        ("Adam", lambda run: run.params[0].requires_grad_(False)),
        ("Adam", lambda run: run.optimizer.add_param_group({"params": run.optimizer.param_groups[0]["params"].pop(0)})),
    ],
)
def test_a_compiled_step_follows_a_change_of_structure(name, change):
    ours, theirs = Run(sj, name, lr=0.1), Run(torch, name, lr=0.1)
    step = sj.compile(ours.step, backend="numpy")
    for _ in range(2):
        step(), theirs.step()
    change(ours), change(theirs)
    for _ in range(2):
        step(), theirs.step()
    with hit(step):
        step(), theirs.step()
    ours.assert_matches(theirs)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_module_trains_alike_compiled_and_after_a_cast(set_to_none):
    def trained(jit):
        sj.random.seed(0)
        net = sj.nn.Sequential(sj.nn.Linear(3, 4), sj.nn.Tanh(), sj.nn.Linear(4, 1))
        optimizer = sj.optim.Adam(net.named_parameters(), lr=0.1)
        net.astype(np.float64)

        @jit
        def step(x):
            (net(x) ** 2).mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none)

        for _ in range(6):
            step(X)
        return step, net, optimizer

    (step, net, optimizer), (_, expected, _) = trained(sj.compile), trained(lambda fn: fn)
    for parameter, other in zip(net.parameters(), expected.parameters()):
        assert_close(parameter, other)
        assert optimizer.state[parameter]["exp_avg"].dtype == np.float64
    assert optimizer.param_groups[0]["param_names"] == ["0.weight", "0.bias", "2.weight", "2.bias"]
    with hit(step):
        step(X)


def test_a_subclass_with_lazy_state_compiles():
    class Adagrad(sj.optim.Optimizer):
        @sj.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    if not self.state[p]:
                        self.state[p]["sum"] = np.zeros_like(p)
                    self.state[p]["sum"] += p.grad**2
                    p -= group["lr"] * p.grad / np.sqrt(self.state[p]["sum"])

    x, expected, total = leaf([1.0, -2.0]), np.array([1.0, -2.0]), 0
    optimizer = Adagrad([x], {"lr": 0.5})
    step = sj.compile(lambda: (optimizer.zero_grad(), (x**2).sum().backward(), optimizer.step()))
    for index in range(6):
        lr = optimizer.param_groups[0]["lr"] = 1 / (index + 2)
        step()
        total += 4 * expected**2
        expected = expected - lr * 2 * expected / np.sqrt(total)
    assert_close(x, expected)
    with hit(step):
        step()


@pytest.mark.parametrize(("name", "options"), [*FIRST_ORDER[1::3], ("LBFGS", {"max_iter": 2, "history_size": 3})])
def test_saved_state_resumes_a_run(name, options):
    first, second = Run(sj, name, **options), Run(sj, name, **{**options, "lr": 0.5})
    step = sj.compile(second.step, backend="numpy")
    step(), first.step(), first.step()
    saved, twin = first.optimizer.state_dict(), copy.deepcopy(first)
    for parameter, other in zip(second.params, first.params):
        parameter.data = other
    first.step(), twin.step()
    second.optimizer.load_state_dict(pickle.loads(pickle.dumps(saved)))
    with hit(step):
        step()
    second.assert_matches(first), twin.assert_matches(first)


def test_pytorchs_adam_state_loads_and_a_wrong_one_changes_nothing():
    ours, theirs = Run(sj, "Adam"), Run(torch, "Adam", lr=0.1)
    theirs.step()
    saved = theirs.optimizer.state_dict()
    saved["state"] = {at: {key: x.numpy() for key, x in state.items()} for at, state in saved["state"].items()}
    with pytest.raises(ValueError, match="don't match"):
        Run(sj, "Adam", two_groups=True).optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match=r"exp_avg of shape \(2,\)"):
        ours.optimizer.load_state_dict({**saved, "state": {1: saved["state"][0]}})
    assert ours.optimizer.param_groups[0]["lr"] == 1e-3
    ours.optimizer.load_state_dict(saved)
    for parameter, other in zip(ours.params, theirs.params):
        parameter.data = other.detach().numpy()
    ours.step(), theirs.step()
    ours.assert_matches(theirs)


@pytest.mark.parametrize(
    "make",
    [
        lambda optim, x: optim.SGD(x),
        lambda optim, x: optim.SGD([]),
        lambda optim, x: optim.SGD([2 * x]),
        lambda optim, x: optim.SGD([X]),
        lambda optim, x: optim.SGD([{"params": {x}}]),
        lambda optim, x: optim.SGD([{"params": [x]}, {"params": x}]),
        lambda optim, x: optim.SGD([x], lr=-1),
        lambda optim, x: optim.SGD([x], momentum=-1),
        lambda optim, x: optim.SGD([x], nesterov=True),
        lambda optim, x: optim.Adam([x], lr=np.nan),
        lambda optim, x: optim.Adam([x], lr=x.detach()),
        lambda optim, x: optim.Adam([x], eps=-1),
        lambda optim, x: optim.Adam([x], betas=(0.9, 1.0)),
        lambda optim, x: optim.AdamW([x], weight_decay=-1),
        lambda optim, x: optim.LBFGS([{"params": x}, {"params": []}]),
    ],
)
def test_bad_arguments_raise_what_pytorch_raises(make):
    with pytest.raises((TypeError, ValueError)) as expected:
        make(torch.optim, torch.ones(2, requires_grad=True))
    with pytest.raises(expected.type):
        make(sj.optim, leaf([1, 1]))


def test_other_mistakes_are_named():
    x = leaf([1, 1])
    with pytest.raises(TypeError, match="lr must be one number"):
        sj.optim.SGD([x]).param_groups[0]["lr"] = "0.1"
    optimizer = sj.optim.SGD([x])
    optimizer.param_groups[0] = {"params": [x], "lr": 0.1}
    with pytest.raises(TypeError, match="add_param_group"):
        optimizer.step()
    with pytest.raises(ValueError, match="strong_wolfe"):
        sj.optim.LBFGS([x], line_search_fn="armijo")
    with pytest.raises(ValueError, match="history_size"):
        sj.optim.LBFGS([x], history_size=0)
    with pytest.raises(TypeError, match="must return the loss"):
        sj.optim.LBFGS([x]).step(lambda: x.sum().backward())


# L-BFGS


def assert_same_counts(ours, theirs):
    for key in ("n_iter", "func_evals"):
        assert ours.optimizer.state[ours.params[0]][key].item() == theirs.optimizer.state[theirs.params[0]][key]


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cpu", {"max_iter": 4, "history_size": 3, "tolerance_change": 1e-5}),
        ("numpy", {"max_iter": 5, "history_size": 50, "tolerance_grad": 1e-3}),
        ("numpy", {"max_iter": 5, "max_eval": 3, "history_size": 1}),
    ],
)
def test_fixed_steps_match_pytorch_on_one_trace_through_convergence(backend, options):
    eager, compiled, theirs = runs = [Run(library, "LBFGS", lr=0.7, **options) for library in (sj, sj, torch)]
    step = sj.compile(compiled.step, backend=backend)
    step(), eager.step(), theirs.step()
    for _ in range(14):
        for run in runs:
            run.optimizer.param_groups[0]["lr"] *= 1.01
        with hit(step):
            assert step().item() == pytest.approx(theirs.step().item(), rel=1e-9)
        eager.step()
    for run in (eager, compiled):
        run.assert_matches(theirs, 1e-8), assert_same_counts(run, theirs)
        assert_close(run.params[0].grad, theirs.params[0].grad.numpy(), 1e-8)
    assert theirs.optimizer.state[theirs.params[0]]["n_iter"] < 14 * options["max_iter"]


@pytest.mark.parametrize("lr", [1, 1e-3, 30])
@pytest.mark.parametrize("whole", [False, True])
def test_line_search_matches_pytorch_and_a_whole_step_falls_back_visibly(lr, whole):
    options = {"lr": lr, "max_iter": 4, "max_eval": 100, "history_size": 3, "line_search_fn": "strong_wolfe"}
    ours, theirs = Run(sj, "LBFGS", **options), Run(torch, "LBFGS", **options)
    closure = sj.compile(ours.closure, backend="numpy")
    step = sj.compile(partial(ours.optimizer.step, closure), enabled=whole)
    for _ in range(3):
        assert step().item() == pytest.approx(theirs.step().item(), rel=1e-9)
    ours.assert_matches(theirs, 1e-8), assert_same_counts(ours, theirs)
    assert ("line search" in step.jit_debug_info()) == whole
    with hit(closure):
        closure()


@pytest.mark.parametrize("effect", ["draw", "count"])
def test_a_closure_with_effects_is_not_called_after_convergence(effect):
    def trained(jit):
        x, rng, calls = leaf([1.0, 2.0]), sj.random.default_rng(0), sj.tensor(0)
        optimizer = sj.optim.LBFGS([x], max_iter=6, history_size=3, tolerance_grad=1e-2)

        def closure():
            optimizer.zero_grad()
            if effect == "count":
                calls[...] += 1
            loss = ((x - (1e-4 * rng.normal(size=2) if effect == "draw" else 0)) ** 2).sum()
            loss.backward()
            return loss

        step = jit(lambda: optimizer.step(closure))
        return step, [*(step().item() for _ in range(3)), calls.item(), rng.normal(size=1).item()]

    step, found = trained(partial(sj.compile, backend="numpy"))
    assert found == pytest.approx(trained(lambda fn: fn)[1])
    with hit(step):
        step()


def test_lbfgs_solves_rosenbrock_in_mixed_dtypes():
    x, y = leaf(-1.2, np.float32), leaf([1.0])
    optimizer = sj.optim.LBFGS([x, y], max_iter=1, history_size=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (1 - x) ** 2 + 100 * (y - x**2) ** 2
        loss.backward()
        return loss.item()

    losses = [optimizer.step(closure) for _ in range(60)]
    assert losses == sorted(losses, reverse=True)
    assert (x.dtype, y.dtype) == (np.float32, np.float64)
    assert (x.item(), y.item()) == pytest.approx((1, 1), abs=1e-3)


@pytest.mark.parametrize("first", [1e-6, 0.3, 0.999, 5.0, 1e6])
def test_line_search_meets_the_conditions_beside_a_region_of_nans(first):
    def evaluate(t):
        return Trial(t, -5 * t - np.log(1 - t), 1 / (1 - t) - 5, None) if t < 1 else Trial(t, np.nan, np.nan, None)

    found, _ = strong_wolfe(evaluate, evaluate(0.0), first, 1e-12)
    assert found.loss <= -4e-4 * found.step
    assert abs(found.slope) <= 0.9 * 4
