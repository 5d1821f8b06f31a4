"""`sj.testing`: each helper passes what is right, and fails what is wrong."""

import subprocess
import sys

import numpy as np
import pytest
from harness import assert_same, backends, hit, leaf, normal

import stagejit as sj
from stagejit.testing import assert_all_fused, assert_compiled, assert_graph_contains, check_module, check_trace

hypothesis = pytest.importorskip("hypothesis")
given, settings = hypothesis.given, hypothesis.settings

few = settings(max_examples=10, derandomize=True, database=None, deadline=None)


def test_assert_compiled_wants_hits_and_nothing_else():
    f, disabled = sj.compile(lambda x: x * x), sj.compile(lambda x: x * x, enabled=False)
    with pytest.raises(AssertionError, match=r"1 hit\(s\), 1 miss"), assert_compiled(f):
        f(leaf(1.0)), f(leaf(2.0))
    with assert_compiled(f):
        assert f(leaf(3.0)).item() == 9
    with pytest.raises(AssertionError, match="0 hit"), assert_compiled(f):
        pass
    with pytest.raises(AssertionError, match="1 eager call"), assert_compiled(f, disabled):
        f(leaf(1.0)), disabled(leaf(1.0))
    with pytest.raises(TypeError, match="compiled functions"), assert_compiled(np.sin):
        pass


def test_assert_graph_contains_counts_in_listings_traces_and_graphs():
    def fn(x):
        return np.sin(np.sin(x @ x))

    x = leaf(normal(3, 3))
    listing, (trace, _) = sj.compile(fn).graph_for(x), sj.trace(fn, (x,))
    for each in (trace, trace.graph):
        assert_graph_contains(each, "sin", 2)
    assert_graph_contains(listing, "matmul", 3)
    assert_graph_contains(listing, "matmul", 2, stage=1)
    assert_graph_contains(listing, "cos")
    assert_graph_contains(listing, "cos", 0, stage=0)
    with pytest.raises(AssertionError, match="expected 1 matmul, but found 3"):
        assert_graph_contains(listing, "matmul", 1)
    with pytest.raises(AssertionError, match="expected some tanh, but found 0"):
        assert_graph_contains(listing, "tanh")
    with pytest.raises(ValueError, match="no operation is named 'sine'"):
        assert_graph_contains(listing, "sine", 0)
    with pytest.raises(ValueError, match="no stage 2"):
        assert_graph_contains(listing, "sin", 0, stage=2)
    with pytest.raises(TypeError, match="graph_for"):
        assert_graph_contains(sj.compile(fn), "sin", 0)


def test_assert_all_fused_names_what_stands_apart():
    def chain(x):
        return np.tanh(x * x) + x

    x = leaf(normal(3, 3))
    assert_all_fused(sj.compile(chain).graph_for(x))
    with pytest.raises(AssertionError, match="stage 0 has 3 separate parts"):
        assert_all_fused(sj.compile(chain, optimize=False).graph_for(x))
    listing = sj.compile(lambda x: chain(x @ x)).graph_for(x)
    assert_all_fused(listing, except_for=["matmul"], stage=0)
    with pytest.raises(AssertionError, match=r"2 separate parts: .*matmul"):
        assert_all_fused(listing)


@backends
def test_check_trace_leaves_state_as_it_was(backend):
    weight, total, rng, x = leaf(normal(3)), sj.tensor(0.0), sj.random.default_rng(0), leaf(normal(2, 3))

    def fn(inputs, power):
        total[...] += inputs["x"].detach().sum()
        return [np.tanh(inputs["x"] * weight) ** power * rng.random(3), (total > 0, None)]

    assert check_trace(fn, ({"x": x}, 2), backend=backend).hits == 3
    assert (total.item(), x.grad, weight.grad) == (0, None, None)
    assert_same(rng.random(3), sj.random.default_rng(0).random(3))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_check_trace_finds_a_difference_at_each_order(order):
    calls = sj.tensor(0.0)

    def another():
        return calls.__iadd__(1).item()

    class Drifting(sj.Function):
        """Adds what is zero up to this order, and another amount each time at it."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x + another() * (order == 0)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g + another() * (x - x.detach() if order == 2 else 1)

    where = f"at order {order}.*gradient of order {order} by argument 0" if order else "under no_grad.*result 0"
    with pytest.raises(AssertionError, match=where):
        check_trace(lambda x: Drifting.apply(x), leaf(normal(3)), saved=False)


def test_check_trace_saves_a_function_with_captured_state():
    weight, total = leaf(normal(3)), sj.tensor(1.0)

    def fn(x):
        total[...] += 1
        return np.tanh(x * weight * total)

    assert (check_trace(fn, leaf(normal(3, seed=1))).hits, total.item()) == (3, 1)


def test_check_trace_goes_through_a_save_and_a_load(monkeypatch):
    other, x = sj.compile(lambda x: 3 * x), leaf(normal(3))
    with sj.no_grad():
        other(x.detach().requires_grad_())
    monkeypatch.setattr(sj.testing.checks, "load", lambda buffer: other)
    with pytest.raises(AssertionError, match="the loaded function, under no_grad, differs"):
        check_trace(lambda x: 2 * x, x)


def test_check_module_checks_both_modes_and_restores_them():
    model = sj.nn.Sequential(sj.nn.Linear(3, 4), sj.nn.BatchNorm1d(4), sj.nn.Dropout(0.5))
    model[2].eval()
    before, traces = {name: x.numpy().copy() for name, x in model.state_dict().items()}, sj.counters().traces
    check_module(model, leaf(normal(5, 3)), backend="numpy")
    assert sj.counters().traces - traces == 4  # with and without gradients, in each mode
    assert [each.training for each in model.modules()] == [True, True, True, False]
    assert_same(list(model.state_dict().values()), list(before.values()))


def test_compiled_modules_and_methods_are_accepted():
    class Scaled:
        @sj.compile
        def twice(self, x):
            return 2 * x

    x = leaf(normal(2, 3))
    for compiled in (sj.compile(sj.nn.Linear(3, 2)), Scaled().twice):
        assert check_trace(compiled, x).hits == 3
        assert compiled.misses == 0  # so the eager side was really eager
        compiled(x)
        with assert_compiled(compiled):
            compiled(x)


@few
@given(sj.testing.tensors(requires_grad=True), sj.testing.tensors((2, 3), "int8"))
def test_tensors_have_what_was_asked_for(x, integers):
    assert (integers.shape, integers.dtype, integers.requires_grad) == ((2, 3), np.int8, False)
    assert np.abs(x.numpy()).max() <= 2
    assert_same(sj.grad((x * x).sum(), x)[0], 2 * x.numpy())


@few
@given(sj.testing.programs())
def test_programs_pass_check_trace(program):
    arguments = program.arguments(program.tensors())
    compiled = check_trace(program.function, arguments, backend="numpy")
    copies = [sj.tensor(x.numpy(), requires_grad=x.requires_grad) for x in arguments]
    with hit(compiled):
        assert all(np.isfinite(x.numpy()).all() for x in compiled(*copies))


def test_only_a_strategy_imports_hypothesis():
    script = (
        "import sys, stagejit as sj; sj.testing.check_trace; assert not {'hypothesis', 'jax'} & set(sys.modules); "
        "sj.testing.tensors(); assert 'hypothesis' in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
