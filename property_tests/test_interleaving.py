"""Whatever happens between calls and backward passes, a compiled model equals its eager twin."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import stagejit as sj
from property_tests.harness import BACKENDS, examples
from stagejit.testing import assert_compiled
from stagejit.testing.gradients import repeated_gradients

SEEDS = st.integers(0, 99)


@sj.traceable
class Softened(sj.Function):
    """tanh, with half of its slope."""

    @staticmethod
    def forward(ctx, x):
        y = np.tanh(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return 0.5 * g * (1 - ctx.saved_tensors[0] ** 2)


def uniform(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


class Model:
    """Its flag, number and array take two values each, which stays within what a signature may retrace."""

    def __init__(self):
        self.weights = [sj.tensor(uniform(0, 3, 3), requires_grad=True), sj.tensor(uniform(1, 3), requires_grad=True)]
        self.average = sj.tensor(np.zeros(3))
        self.training, self.options, self.offsets = True, {"gain": 1.0}, np.zeros(3)
        self.pending = []

    def forward(self, x):
        hidden = Softened.apply(x @ self.weights[0] + self.weights[1]) * self.options["gain"]
        if self.training:
            with sj.no_grad():
                self.average += 0.25 * (hidden.mean(axis=0) - self.average)
        centred = hidden - (hidden.mean(axis=0) if self.training else self.average)
        return np.sin(centred + self.offsets) * x, (x * x).sum() / x.shape[0]

    def descend(self, rate):
        with sj.no_grad():
            for weight in self.weights:
                weight -= rate * np.sin(weight)


def assert_agree(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got is None) == (wanted is None)
        if wanted is not None:
            assert got.requires_grad == wanted.requires_grad
            tolerance = 1e-4 * (1 + np.abs(wanted.numpy()).max())  # any value may have passed through float32
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=0, atol=tolerance, strict=True)


def gradients(outputs, leaves, order):
    def loss(found):
        return sum(np.sin(x).sum() for x in found[-1] if x is not None and x.requires_grad)

    options = {"create_graph": False, "retain_graph": True, "materialize_grads": False}
    return [x for each in repeated_gradients(outputs, leaves, order, loss, **options) for x in each]


class Twins(RuleBasedStateMachine):
    def __init__(self, backend, seen):
        super().__init__()
        self.models, self.seen = (Model(), Model()), seen
        self.forward = sj.compile(self.models[0].forward, backend=backend)
        self.descend = sj.compile(self.models[0].descend, backend=backend)
        self.call(2, "float64", True, True, 0)

    @rule(
        rows=st.sampled_from([1, 2, 4, 5, 7]),
        dtype=st.sampled_from(["float64", "float64", "float32"]),
        requires_grad=st.booleans(),
        recorded=st.sampled_from([True, True, False]),
        seed=SEEDS,
    )
    def call(self, rows, dtype, requires_grad, recorded, seed):
        xs = [sj.tensor(uniform(seed, rows, 3), dtype, requires_grad) for _ in self.models]
        with sj.enable_grad() if recorded else sj.no_grad():
            self.seen.add("an old trace" if self.forward.has_trace_for(xs[0]) else "a new trace")
            self.forward.graph_for(xs[0])  # traces if it must, and updates nothing
            with assert_compiled(self.forward):
                actual = self.forward(xs[0])
            expected = self.models[1].forward(xs[1])
        assert_agree(actual, expected)
        if recorded:
            for model, x, outputs in zip(self.models, xs, (actual, expected)):
                model.pending.append((outputs, [*model.weights, x][: 2 + requires_grad]))

    @rule(seed=SEEDS)
    def call_as_at_first(self, seed):
        """The trace that is most likely to be stale."""
        self.call(2, "float64", True, True, seed)

    @rule(age=SEEDS, order=st.integers(1, 3), used=st.sampled_from([slice(2), slice(1), slice(1, 2)]))
    def differentiate(self, age, order, used):
        calls = [model.pending[-1 - age % len(model.pending)] for model in self.models]
        assert_agree(*(gradients(outputs[used], leaves, order) for outputs, leaves in calls))
        self.seen.add(f"order {order}")

    @rule(rows=st.sampled_from([(4, 4, 4, 4, 4), (2, 4, 5, 7, 4, 5, 7)]), seed=SEEDS)
    def train(self, rows, seed):
        """Steps with a gradient penalty, whose backward passes repeat. Later rules go on through the last penalty."""
        for step, count in enumerate(rows):
            self.call(count, "float64", True, True, seed + step)
            calls = sj.counters().native_calls
            found = []
            for model in self.models:
                (field, spread), leaves = model.pending.pop()
                (slope,) = sj.grad((field * field).mean() + spread, leaves[-1], create_graph=True)
                (slope * slope).sum().backward(retain_graph=True)
                found.append([slope])
                if step == len(rows) - 1:
                    model.pending.append(((slope, spread), leaves))
            assert_agree(*found)
        if sj.counters().native_calls == calls + 2:
            self.seen.add("one stage for each pass")

    @precondition(lambda self: len(self.models[0].pending) > 1)
    @rule()
    def backward_and_free(self):
        for model in self.models:
            model.pending.pop(0)[0][0].sum().backward()

    @rule(rate=st.sampled_from([0.1, 0.2, 0.3, 0.4]))
    def update_parameters(self, rate):
        self.descend.graph_for(rate)
        with assert_compiled(self.descend):
            self.descend(rate)
        self.models[1].descend(rate)

    @rule(seed=SEEDS)
    def replace_a_parameter(self, seed):
        for model in self.models:
            model.weights[1] = sj.tensor(uniform(seed, 3), requires_grad=True)

    @rule(what=st.sampled_from(["mode", "number", "array"]))
    def switch(self, what):
        for model in self.models:
            if what == "mode":
                model.training = not model.training
            elif what == "number":
                model.options["gain"] = 2.5 - model.options["gain"]
            else:
                model.offsets[1] = 1 - model.offsets[1]
        self.seen.add(what)

    @invariant()
    def the_state_agrees(self):
        assert_agree(*([model.average, *model.weights, *(x.grad for x in model.weights)] for model in self.models))


@pytest.mark.parametrize(("backend", "count"), [(name, 12 if name == "numpy" else 4) for name in BACKENDS])
def test_compiled_equals_eager_throughout(backend, count):
    seen = set()
    scripted = Twins(backend, seen)  # the random runs are too few to be sure of reaching these
    for what in ("mode", "number", "array"):
        scripted.switch(what)
    scripted.train((2, 4, 5, 7, 4, 5, 7, 4, 5, 7), 0)
    scripted.differentiate(0, 2, slice(2))
    scripted.the_state_agrees()
    options = settings(examples(count), stateful_step_count=30)
    run_state_machine_as_test(lambda: Twins(backend, seen), settings=options)
    assert seen >= {"an old trace", "a new trace", "order 2", "order 3", "mode", "number", "array"}
    assert "one stage for each pass" in seen
