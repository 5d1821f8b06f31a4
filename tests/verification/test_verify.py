"""`sj.verify` passes correct functions, and catches and names each kind of planted mistake."""

import re

import numpy as np
import pytest

import stagejit as sj
from stagejit.closure.node import Closure
from stagejit.ir.primitive import Rules
from stagejit.ops.arithmetic import mul
from stagejit.ops.transcendental import sin
from stagejit.stages import stage


def leaf(*shape, seed=0, scale=1.0, dtype=np.float64):
    return sj.tensor(scale * np.random.default_rng(seed).normal(size=shape), dtype, requires_grad=True)


def interpreted(fn, nderivs=None):
    return sj.compile(fn, nderivs=nderivs, backend="numpy")


def failure(fn, *args, **options):
    with pytest.raises(sj.VerificationError) as caught:
        sj.verify(fn, args, **options)
    return str(caught.value)


def assert_checked(report, nderivs):
    assert report.nderivs == nderivs
    for order in range(nderivs + 1):
        assert report.made[order, "eager"] and report.made[order, "perturbed inputs"]
        assert bool(report.made[order, "finite differences"]) == (order > 0)


def exp_wrong_at(order, error=1.01):
    """exp, whose derivative of this order is too large in element 2 alone."""

    class Exp(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return np.exp(x)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            if order == 1:
                return g * np.exp(x) * np.where(np.arange(x.size) == 2, error, 1).astype(x.dtype)
            return g * exp_wrong_at(order - 1, error)(x)

    return Exp.apply


def with_inner_gradient(x):
    (slope,) = sj.grad(np.sin(x).sum(), [x], create_graph=True)
    (stopped,) = sj.grad((x**3).sum(), [x])
    return slope * stopped


def with_no_grad(x):
    with sj.no_grad():
        scale = np.exp(x)
    y = x * x
    with sj.no_grad():
        y *= 2
    return np.sin(y) * scale


CORRECT = {
    "linear": lambda x: 3 * x.sum(),
    "identity": lambda x: x,
    "tiny": lambda x: 1e-20 * np.sin(x),
    "huge": lambda x: 1e20 * np.sin(x),
    "tiny beside an offset": lambda x: 1 + 1e-20 * np.sin(x),
    "cancelling": lambda x: np.sin(x) ** 2 + np.cos(x) ** 2,
    "kinks": lambda x: np.where(x > 0, x**2, abs(x)) * x.max() + np.maximum(x, 0) ** 3 + np.floor(x),
    "detach": lambda x: np.sin(x * x.detach()),
    "no_grad": with_no_grad,
    "inner gradient": with_inner_gradient,
    "cast": lambda x: np.sin(x.astype(np.float32)),
    "mixed outputs": lambda x: {"y": np.tanh(x), "rest": (x > 0, x.argmax(), None, x.prod())},
    "Function": lambda x: exp_wrong_at(9)(x * x),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CORRECT)
def test_correct_functions_pass(name, dtype):
    assert_checked(sj.verify(interpreted(CORRECT[name], 3), (leaf(5, dtype=dtype),)), 3)


@pytest.mark.parametrize("nderivs", [0, 1, None, 4])
def test_every_order_up_to_nderivs_is_checked_on_native_hits(nderivs):
    f = sj.compile(lambda x, y: np.tanh(x * (x + y)), nderivs=nderivs)
    report = sj.verify(f, (leaf(3), leaf(3, seed=1)), loss_fn=lambda z: z * z)
    assert_checked(report, 2 if nderivs is None else nderivs)
    assert f.misses == 1 and f.hits > 0
    assert re.search(r"\n0 +\d+ made, 0 skipped", str(report))


@pytest.mark.parametrize(
    ("fn", "values"),
    [(np.log, [1e-12, 1.0]), (np.sqrt, [1e-20, 1e-9]), (np.arccosh, [1.0001, 2.0]), (np.sin, [1e6, 0.0])],
)
def test_inputs_near_the_edge_of_a_domain_pass(fn, values):
    assert_checked(sj.verify(interpreted(lambda x: fn(x), 3), sj.tensor(values, requires_grad=True)), 3)


def test_a_kink_is_skipped_and_counted():
    report = sj.verify(interpreted(lambda x: np.where(x > 0, x, 0), 1), sj.tensor([0.0, 1.0], requires_grad=True))
    assert (report.made[1, "finite differences"], report.skipped[1, "finite differences"]) == (1, 1)


@pytest.mark.parametrize("activation", [np.tanh, lambda h: np.maximum(h, 0)])
def test_a_float32_method_with_captured_parameters_passes(activation):
    class Net:
        def __init__(self):
            self.weights = [leaf(8, 8, seed=seed, scale=0.5, dtype=np.float32) for seed in range(4)]

        @sj.compile(nderivs=3)
        def forward(self, x):
            for weight in self.weights:
                x = activation(x @ weight)
            return x

    report = sj.verify(Net().forward, (np.ones((16, 8), np.float32),))
    assert report.made[1, "finite differences"] == 2 * 4


def test_a_plain_callable_takes_nested_and_keyword_arguments():
    def f(pair, index, *, power):
        return pair["a"][index] ** power, pair["b"][0] * pair["a"]

    args = ({"a": leaf(3), "b": [np.arange(3.0)]}, np.array([2, 0]))
    assert_checked(sj.verify(f, args, lambda y, z: y.sum() * z, kwargs={"power": 3}), 2)


def test_the_eager_reference_runs_the_python_of_a_nested_compiled_function():
    inner = interpreted(lambda x: np.sin(x))
    assert_checked(sj.verify(interpreted(lambda x: inner(x) * x), leaf(3)), 2)
    assert inner.hits == inner.misses == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_wrong_rule_is_caught_at_its_order(order, dtype):
    def f(x, y):
        return x + exp_wrong_at(order)(y)

    args = leaf(40, dtype=dtype), leaf(40, seed=1, dtype=dtype)
    assert_checked(sj.verify(interpreted(f, order - 1), args), order - 1)
    message = failure(interpreted(f, 3), *args, seed=7)
    assert re.search(rf"stage {order}: .* by args\[1\] differs from finite .* element \[2\].*seed 7", message)


@pytest.mark.parametrize("factor", [0.0, 1.001])
def test_a_wrong_primitive_rule_is_caught_for_a_tiny_captured_gradient(monkeypatch, factor):
    (rule,) = sin.derivative.rules
    wrong = Rules(lambda ap, g, _out, x: ap(mul, rule(ap, g, _out, x), factor))
    monkeypatch.setattr(sin.derivative, "pull_back", wrong.pull_back)
    weight = leaf(3)
    message = failure(interpreted(lambda x: 1e-20 * x * np.sin(weight)), leaf(3, seed=1))
    assert "stage 1: the order-1 gradient by captured weight differs from finite differences" in message


@pytest.mark.parametrize("backward", [lambda g, x: g * 2 * x.detach(), lambda g, x: g.detach() * 2 * x])
def test_a_stop_inside_a_backward_is_caught(backward):
    class Square(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    assert "stage 2" in failure(interpreted(Square.apply), leaf(3))


def test_an_edge_that_is_wrongly_pruned_when_an_output_is_unused_is_caught(monkeypatch):
    derive_next = stage.Stage.next

    def pruning(self, request):
        if self.number == 0 and len(request.seeded) == 1:
            request = request._replace(needed=(True, False))
        return derive_next(self, request)

    monkeypatch.setattr(stage.Stage, "next", pruning)
    message = failure(interpreted(lambda x, y: (x * y, np.sin(x + y))), leaf(3), leaf(3, seed=1))
    assert re.search(r"stage 1: with the result\[0\] unused, .* by args\[1\] differs from eager.*element", message)


def test_a_wrong_saved_value_is_caught(monkeypatch):
    initialise = Closure.__init__

    def corrupting(self, *args):
        initialise(self, *args)
        self.saved = [x + 0.01 * (np.arange(4) == 3) for x in self.saved]

    monkeypatch.setattr(Closure, "__init__", corrupting)
    message = failure(interpreted(lambda x: np.exp(x)), leaf(4))
    assert re.search(r"stage 1: .* by args\[0\] differs from eager.*element \[3\].*seed 0", message)


def test_a_saved_value_that_is_treated_as_a_constant_is_caught(monkeypatch):
    slot_edges = Closure.slot_edges

    def cutting(self):
        stage = self.compiled.stage
        return [None if stage.number == 0 and slot in stage.saved else x for slot, x in enumerate(slot_edges(self))]

    monkeypatch.setattr(Closure, "slot_edges", cutting)
    assert re.search(r"stage 2: .* by args\[0\] differs from eager", failure(interpreted(lambda x: np.exp(x)), leaf(4)))


@pytest.mark.parametrize("given", [np.array([1.0, 2.0]), np.array([3, 1]), np.array(True)])
def test_a_frozen_input_is_caught(given):
    class Peek(sj.Function):
        @staticmethod
        def forward(ctx, x):
            return x, x.tolist()

    message = failure(interpreted(lambda x, y: x * np.array(Peek.apply(y)[1])), leaf(2), given)
    assert re.search(r"stage 0: the result differs from eager.*element.*frozen into the trace", message)


def test_a_nan_gradient_raises_and_names_its_source():
    message = failure(interpreted(lambda x: np.sqrt(x * x)), sj.tensor([1.0, 0.0], requires_grad=True))
    assert re.search(r"stage 1: .* by args\[0\] is NaN .* element \[1\]. The first NaN was made by mul", message)


def test_a_call_that_never_hits_raises():
    assert re.search("never hit.*enabled=False", failure(sj.compile(lambda x: x * x, enabled=False), leaf(2)))
    x = leaf(2)
    assert "never hit" in failure(interpreted(lambda x, u: sj.grad((x * u).sum(), [x])), x, x * x)


def test_an_order_without_comparisons_raises():
    assert "no comparison with finite differences was made at order 1" in failure(lambda x: x * x, np.ones(2))


@pytest.mark.parametrize("wrong_order", [2, 9])
def test_state_is_left_as_it_was(wrong_order):
    weight, steps, total, x, buffer = leaf(3), sj.tensor(0), sj.tensor(np.ones(3)), leaf(3, seed=1), np.ones(3)
    view = total[1:]
    x.grad = gradient = sj.tensor(np.ones(3))

    def step(x, total, buffer):
        y = exp_wrong_at(wrong_order)(x) * weight
        total += y
        buffer *= 2
        steps[...] += 1
        with sj.no_grad():
            weight[...] -= 0.1 * x
        return y * weight

    def loss(y):
        np.random.rand()
        return y.sum()

    def state():
        arrays = [t.tolist() for t in (weight, steps, total, view, x, buffer, gradient)]
        return arrays, total.requires_grad, weight.grad, id(x.grad), np.random.get_state()[2]

    before = state()
    if wrong_order == 2:
        assert "stage 2" in failure(interpreted(step), x, total, buffer, loss_fn=loss)
    else:
        assert_checked(sj.verify(interpreted(step), (x, total, buffer), loss), 2)
    assert state() == before
    total += 1
    assert view.tolist() == [2, 2]


def test_a_frozen_random_draw_raises_and_the_generator_is_rewound():
    rng = np.random.default_rng(3)
    assert "stage 0" in failure(interpreted(lambda x: x * rng.normal(size=2)), leaf(2))
    assert rng.normal() == np.random.default_rng(3).normal()


def test_a_step_that_calls_backward_and_returns_its_loss():
    w = leaf(2)

    def step(x):
        w.grad = None
        loss = ((w * x) ** 2).sum()
        loss.backward()
        return loss, w.grad

    assert_checked(sj.verify(interpreted(step), (np.ones(2),)), 2)
