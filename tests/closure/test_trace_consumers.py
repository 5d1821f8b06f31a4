"""Whatever runs a trace honours each of its guards and effects, or refuses it."""

import dataclasses
import io
import types

import numpy as np
import pytest
from harness import hit, leaf

import stagejit as sj
from stagejit.func import vmap
from stagejit.tracing.effects import Effect
from stagejit.tracing.outputs import Outputs


def reloaded(compiled):
    sj.save(compiled, buffer := io.BytesIO())
    return sj.load(io.BytesIO(buffer.getvalue()))


@pytest.fixture
def state():
    """`slope(x)` is the derivative of `x * u * w` by `w`, which is `3 * x * w**2` since `u` is `w**2`."""
    w = leaf(2.0)
    state = types.SimpleNamespace(w=w, u=w**2)
    state.slope = lambda x: sj.grad(x * state.u * state.w, [state.w], retain_graph=True)[0]
    return state


@pytest.fixture
def to_jax():
    with pytest.importorskip("jax").enable_x64(True):
        yield sj.interop.to_jax


def test_save_refuses_an_inner_gradient_through_a_captured_history(state):
    compiled = sj.compile(state.slope)
    assert compiled(sj.tensor(1.0)).item() == 12
    with pytest.raises(TypeError, match="through the history"):
        reloaded(compiled)


def test_save_judges_the_history_that_is_captured_now(state):
    dependent, state.u = state.u, leaf(4.0)
    compiled = sj.compile(state.slope)
    assert compiled(sj.tensor(1.0)).item() == reloaded(compiled)(sj.tensor(1.0)).item() == 4
    state.u = dependent
    with pytest.raises(TypeError, match="through the history"):
        reloaded(compiled)


def test_save_drops_a_trace_whose_captured_tensors_have_become_one(state):
    state.u = leaf(2.0)
    compiled = sj.compile(state.slope)
    assert compiled(sj.tensor(1.0)).item() == 2
    state.u = state.w
    with pytest.raises(ValueError, match="no trace that still holds"):
        reloaded(compiled)
    assert compiled(sj.tensor(1.0)).item() == reloaded(compiled)(sj.tensor(1.0)).item() == 4


def test_save_refuses_a_write_through_a_reshape_that_numpy_would_copy():
    strided = sj.tensor(np.ones((2, 3))).T

    @sj.compile
    def fn(x):
        strided.reshape(-1)[0] = x
        return strided.sum()

    assert fn(sj.tensor(100.0)).item() == 6
    with pytest.raises(TypeError, match="reshape of a strided input"):
        reloaded(fn)


def test_to_jax_refuses_an_inner_gradient_through_a_captured_history(state, to_jax):
    dependent, state.u = state.u, leaf(4.0)
    exported = to_jax(state.slope)
    assert exported(1.0) == 4
    state.u = dependent
    for fn in exported, to_jax(state.slope):
        with pytest.raises(TypeError, match="through the history"):
            fn(1.0)


def test_the_gradient_is_right_once_the_history_is_computed_inside(state, to_jax):
    def slope(x):
        return sj.grad(x * state.w**2 * state.w, [state.w])[0]

    compiled = sj.compile(slope)
    assert compiled(sj.tensor(1.0)).item() == reloaded(compiled)(sj.tensor(1.0)).item() == to_jax(slope)(1.0) == 12


def test_a_trace_refuses_an_inner_gradient_through_a_captured_history(state):
    with pytest.raises(TypeError, match="through the history"):
        sj.trace(state.slope, [sj.tensor(1.0)])


def test_vmap_runs_an_inner_gradient_through_a_captured_history_eagerly(state):
    dependent, state.u = state.u, leaf(4.0)
    compiled, xs = sj.compile(state.slope), np.array([1.0, 2.0])
    vmap(compiled)(xs)
    with hit(compiled):
        assert vmap(compiled)(xs).tolist() == [4, 8]
    state.u = dependent
    assert vmap(compiled)(xs).tolist() == [12, 24]
    assert "through the history" in compiled.jit_debug_info()


@dataclasses.dataclass(frozen=True, eq=False)
class Novelty(Effect):
    """A whole new effect in one class: it counts the calls, and misses once the count has reached 100."""

    calls: list

    def guard(self, code):
        code.miss_if(f"len({code.constant(self.calls)}) >= 100", "there were too many calls")

    def commit(self, code):
        code.line(code.call(self.calls.append, code.operand(0)))


@pytest.fixture
def novel_effect(monkeypatch):
    """Every trace gets an effect that no consumer has heard of."""
    effect, known = Novelty([]), Outputs.effects
    monkeypatch.setattr(Outputs, "effects", lambda outputs: [effect, *known(outputs)])
    return effect


def test_a_replay_runs_the_guard_and_the_commit_of_a_new_effect(novel_effect):
    compiled, x = sj.compile(lambda x: 2 * x), sj.tensor(1.0)
    compiled(x)
    with hit(compiled):
        assert compiled(x).item() == 2
    assert compiled.has_trace_for(x)
    assert list(map(id, novel_effect.calls)) == [id(x), id(x)]
    novel_effect.calls.extend([None] * 100)
    assert not compiled.has_trace_for(x)


def test_an_effect_that_a_consumer_does_not_name_is_refused(novel_effect):
    compiled, x = sj.compile(lambda x: 2 * x), sj.tensor(1.0)
    compiled(x)
    with pytest.raises(TypeError, match="Novelty"):
        reloaded(compiled)
    assert vmap(compiled)(np.ones(2)).tolist() == [2, 2]
    assert "under vmap, it has the effect Novelty" in compiled.jit_debug_info()
    trace, _ = sj.trace(lambda x: 2 * x, [x], nderivs=1)
    with pytest.raises(ValueError, match="gradients that it was traced with"):
        trace(leaf(1.0))
    with pytest.raises(TypeError, match="under vmap, it has the effect Novelty"):
        vmap(trace)(np.ones(2))
    with pytest.raises(TypeError, match="inside a compiled function, it has the effect Novelty"):
        sj.compile(trace)(x)


def test_to_jax_refuses_an_effect_that_it_does_not_name(novel_effect, to_jax):
    with pytest.raises(TypeError, match="Novelty"):
        to_jax(np.sin)(1.0)
