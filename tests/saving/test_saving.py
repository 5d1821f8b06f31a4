"""What a loaded function does, and what `save` refuses."""

import io
import os
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close, backends, derivatives, hit, leaf

import stagejit as sj

Pair = namedtuple("Pair", "first second")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "version1.sj"


def saved(fn):
    sj.save(fn, buffer := io.BytesIO())
    return buffer.getvalue()


def reloaded(fn):
    loaded = sj.load(io.BytesIO(content := saved(fn)))
    assert saved(loaded) == content == saved(fn)
    return loaded


def interpreted(fn):
    return sj.compile(fn, backend="numpy")


@backends
def test_differentiates_to_the_same_depth(backend):
    f = sj.compile(lambda x: x**4, nderivs=2, backend=backend)
    f(leaf(1.0))
    g, x = reloaded(f), leaf(2.0)
    with hit(g):
        y = g(x)
    assert (y.item(), derivatives(y, x, 2)) == (16, [32, 48])
    with pytest.raises(RuntimeError, match="nderivs=3"):
        derivatives(g(x), x, 3)
    assert g.graph_for(x) == f.graph_for(x)
    assert "hits: 2" in g.jit_debug_info()


def test_captured_values_are_the_current_ones_and_are_copied():
    state = {"w": leaf([1.0, 2.0])}
    f = interpreted(lambda x: (state["w"] * x * np.array([1.0, 10.0])).sum())
    f(np.ones(2))
    state["w"] = leaf([3.0, 4.0])
    g = reloaded(f)
    (y := g(np.array([1.0, 2.0]))).backward()
    assert y.item() == 83
    assert_close(g.captured[0].grad, [1, 20])
    assert state["w"].grad is None


def test_stale_traces_are_left_out():
    state = {"k": 2.0}
    f = interpreted(lambda x: x * state["k"])
    f(np.ones(1))
    state["k"] = 3.0
    with pytest.raises(ValueError, match=r"no trace that still holds, since .*'k'.* changed"):
        saved(f)
    f(np.ones(1))
    assert reloaded(f)(np.ones(1)).item() == 3
    state["k"] = 2.0
    assert reloaded(f)(np.ones(1)).item() == 2


def test_an_unknown_signature_names_the_known_ones():
    f = interpreted(lambda x, mode: x + 1 if mode == "up" else x - 1)
    f(np.zeros(2), "up"), f(np.zeros(2), "down")
    g = reloaded(f)
    assert [g(np.zeros(2), mode).tolist() for mode in ("up", "down")] == [[1, 1], [-1, -1]]
    for args in [(np.zeros(3), "up"), (np.zeros(2, int), "up"), (np.zeros(2), "left"), (np.zeros(2),), (0.0, "up")]:
        assert not g.has_trace_for(*args)
        with pytest.raises(ValueError, match=r"no trace for .* has traces for .*float64\[2\], 'up'"):
            g(*args)


def test_fewer_gradients_need_no_trace_of_their_own():
    f = interpreted(lambda x, y: x * y)
    f(leaf(1.0), leaf(1.0))
    g, x = reloaded(f), leaf(2.0)
    assert derivatives(g(x, np.array(5.0)), x, 1) == [5]
    with sj.no_grad():
        y = g(x, x)
    assert (y.item(), y.requires_grad) == (4, False)


def test_a_trace_under_no_grad_gives_no_silent_zero_gradient():
    f = interpreted(lambda x: x * x)
    with sj.no_grad():
        f(leaf(1.0))
    with pytest.raises(ValueError, match=r"has traces for .* under no_grad"):
        reloaded(f)(leaf(1.0))


@backends
def test_symbolic_sizes_numbers_and_assumptions(backend):
    def fn(x, rate):
        n = x.shape[0]
        return (x[1:] - x[:-1]).sum() / n * np.sqrt(rate) if rate > 0 else x.sum(), x[: n // 2], 2 * n + 1, rate**2

    f = sj.compile(fn, backend=backend)
    for n, rate in [(6, 1.0), (7, 2.0), (8, 3.0)]:
        f(leaf(np.ones(n)), rate)
    g, x = reloaded(f), leaf(np.arange(11.0))
    mean_step, half, count, square = g(x, 4.0)
    assert (half.tolist(), count, square) == ([0, 1, 2, 3, 4], 23, 16.0)
    assert_close(mean_step, 20 / 11)
    assert_close(sj.grad(mean_step, [x])[0], np.r_[-2, np.zeros(9), 2] / 11)
    with pytest.raises(ValueError, match=r"at test_saving.py:\d+ came out the other way"):
        g(x, -1.0)


def test_branches_on_data():
    f = interpreted(lambda x: x * 2 if x > 0 else x * 3 if x > -5 else x)
    f(sj.tensor(1.0)), f(sj.tensor(-1.0))
    g = reloaded(f)
    assert [g(sj.tensor(x)).item() for x in (4.0, -4.0, 1.0)] == [8, -12, 2]
    with pytest.raises(ValueError, match="the value that Python asked for"):
        g(sj.tensor(-9.0))


def test_updates_of_arguments_and_of_captured_tensors():
    total = sj.tensor(0.0)

    def fn(x):
        total[...] += x.sum()
        x *= 2
        return total + 0

    (f := interpreted(fn))(np.ones(2))
    g, x = reloaded(f), np.array([1.0, 2.0])
    assert [g(x).item(), g(x).item(), x.tolist(), total.item()] == [5, 11, [4, 8], 2]
    assert reloaded(g)(x).item() == 23


def test_a_training_step_keeps_its_accumulated_gradient():
    w = leaf(3.0)
    f = interpreted(lambda x: (w * w * x).backward())
    f(np.array(1.0)), f(np.array(1.0))
    g = reloaded(f)
    (own,) = g.captured
    g(np.array(2.0))
    assert own.grad.item() == 6 + 6 + 12
    own.grad = None
    g(np.array(0.5))
    assert own.grad.item() == 3


def test_a_returned_leaf_still_requires_grad():
    (f := interpreted(lambda x: (x * 2).detach().requires_grad_()))(leaf(1.0))
    y = reloaded(f)(leaf(2.0))
    assert (y.item(), y.is_leaf, y.requires_grad) == (4, True, True)


def test_an_inner_gradient_still_sees_which_inputs_are_the_same():
    f, x, y = interpreted(lambda a, b: sj.grad(a * b, [a], create_graph=True)[0]), leaf(3.0), leaf(5.0)
    f(x, x)
    assert reloaded(f)(y, y).item() == 10
    assert not reloaded(f).has_trace_for(x, y)
    f(x, y)
    g = reloaded(f)
    assert [g(x, y).item(), g(x, x).item()] == [5, 6]


def test_nesting_plain_values_and_views():
    plain = [None, True, 2**70, -0.0, np.inf, "é'\n", b"\xff", np.float32(0.1), np.dtype("i2"), slice(1, None), float]
    f = interpreted(lambda p, *, d: {"pair": Pair(p.first + d[1, "a"][0], p.second[1:]), 3: plain})
    f(Pair(np.zeros(2), sj.tensor([0, 0])), d={(1, "a"): [np.zeros(2)]})
    base = sj.tensor([5, 6])
    result = reloaded(f)(Pair(np.ones(2), base), d={(1, "a"): [np.ones(2)]})
    base += 1
    assert (result["pair"].first.tolist(), result["pair"].second.tolist()) == ([2, 2], [7])
    assert repr(result[3]) == repr(plain)


def test_a_bound_method_saves_only_its_own_object():
    class Scaler:
        def __init__(self, k):
            self.k = sj.tensor(k)

        @interpreted
        def apply(self, x, shift):
            return self.k * x + shift

    two, three = Scaler(2.0), Scaler(3.0)
    for shift in (1.0, 2.0, 3.0):
        two.apply(np.ones(1), shift), three.apply(np.ones(1), shift)
    assert [reloaded(x.apply)(np.ones(1), 0.5).item() for x in (two, three)] == [2.5, 3.5]
    with pytest.raises(TypeError, match=r"argument args\[0\], which is a .*Scaler object"):
        saved(Scaler.apply)


@pytest.mark.parametrize("by_class", [False, True])
def test_a_compiled_module(by_class):
    class Square(sj.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = sj.nn.Parameter(np.array(3.0))

        def forward(self, x):
            return self.weight * x * x

    module = interpreted(Square)() if by_class else interpreted(Square())
    module(leaf(1.0))
    x = leaf(2.0)
    assert derivatives(reloaded(module)(x), x, 2) == [12, 6]


def test_a_trace():
    trace, _ = sj.trace(lambda x: x**3, (leaf(1.0),), nderivs=1)
    x = leaf(2.0)
    assert derivatives(reloaded(trace)(x), x, 1) == [12]


@sj.traceable
class Exp(sj.Function):
    """Its gradient is deliberately twice the true one."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return np.exp(x)

    @staticmethod
    def backward(ctx, g):
        return g * 2 * np.exp(*ctx.saved_tensors)


@backends
def test_a_traceable_function_keeps_its_own_backward(backend):
    f = sj.compile(lambda x: Exp.apply(x * np.ones(1)).sum(), backend=backend)
    f(leaf([1.0, 1.0])), f(leaf([1.0, 1.0, 1.0]))
    x = leaf(0.0)
    assert derivatives(reloaded(f)(x + np.zeros(5)), x, 2) == [10, 10]


class Double(sj.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, g: g * 2)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: Double.apply(x), "opaque Function Double"),
        (lambda x: x + sj.random.default_rng(0).normal(), "random draws"),
        (lambda x: {"k": range(3)}, r"the result\['k'\], which is a range"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(fn, message, tmp_path):
    (f := interpreted(fn))(leaf(1.0))
    with pytest.raises(NotImplementedError, match=message):
        sj.save(f, tmp_path / "f.sj")
    assert not list(tmp_path.iterdir())


def test_an_argument_whose_identity_matters_is_refused():
    p = leaf(1.0)
    state = {p: sj.tensor(3.0)}
    (f := interpreted(lambda x: x + state[x]))(p)
    with pytest.raises(NotImplementedError, match="a tensor's identity"):
        saved(f)


def test_misuse():
    with pytest.raises(ValueError, match="sin: it has no trace"):
        saved(sj.compile(np.sin))
    with pytest.raises(TypeError, match="takes a compiled function"):
        saved(np.sin)
    with pytest.raises(TypeError, match="binary file"):
        sj.load(io.StringIO())


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, f = tmp_path / "f.sj", interpreted(lambda x: -x)
    f(np.ones(1))
    sj.save(f, path)
    before = path.read_bytes()
    f(np.ones(1, int))

    def fail(_descriptor):
        raise OSError("the disk is full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        sj.save(f, str(path))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    assert sj.load(path)(np.ones(1)).item() == -1


@backends
def test_the_version_1_fixture(backend):
    """It was saved from this function, with `w = [2, 3]` and `calls = 3`, and must never be written again:

    def f(x, *, rate):
        calls[...] += 1
        if rate > 0 and x.max() > 0:
            return {"energy": ((x[1:] @ w) ** 3).sum() * rate / x.shape[0], "head": x[: x.shape[0] // 2]}
    """
    f, x = sj.load(FIXTURE, backend=backend), leaf(np.ones((10, 2)))
    result = f(x, rate=4.0)
    assert result["head"].shape == (5, 2)
    assert_close(result["energy"], 9 * 125 * 4 / 10)
    (slope,) = sj.grad(result["energy"], [x], create_graph=True)
    assert_close(slope[1], np.array([2, 3]) * 3 * 25 * 4 / 10)
    assert_close(sj.grad(slope[1, 0], [x])[0][1], np.array([4, 6]) * 6 * 5 * 4 / 10)
    assert [each.tolist() for each in f.captured] == [4, [2, 3]]
    assert saved(sj.load(FIXTURE)) == FIXTURE.read_bytes()
