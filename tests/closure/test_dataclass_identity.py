"""A compiled function that takes a dataclass by its fields gets a copy, which must not change its answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from harness import assert_close, backends, hit

import stagejit as sj
from stagejit.func import grad, vmap


@dataclass(eq=False)
class State:
    w: Any
    other: Any = None


@dataclass(frozen=True)
class FrozenState:
    w: Any


def state(value, kind=State):
    return kind(sj.tensor([float(value)]))


@backends
@pytest.mark.parametrize("kind", [State, FrozenState])
@pytest.mark.parametrize("calls_before", [1, 3])
def test_a_captured_instance_is_recognised_when_it_is_passed(kind, calls_before, backend):
    special = state(5, kind)
    f = sj.compile(lambda s: kind(s.w * (2 if s is special else 3)), backend=backend)
    for _ in range(calls_before):
        assert f(state(1, kind)).w.item() == 3
    assert [f(special).w.item() for _ in range(2)] == [10, 10]
    assert f(state(2, kind)).w.item() == 6
    with hit(f, 2):
        assert [f(special).w.item(), f(state(4, kind)).w.item()] == [10, 12]


@backends
def test_an_instance_may_be_the_key_of_a_dict(backend):
    rates = {}
    f = sj.compile(lambda s: State(s.w * rates.get(s, 1.0)), backend=backend)
    for rate in (2.0, 3.0, 4.0):
        rates[new := state(1)] = rate
        assert [f(new).w.item(), f(state(1)).w.item(), f(new).w.item()] == [rate, 1, rate]


@backends
def test_an_instance_may_be_in_a_set_or_a_list(backend):
    first, second = state(1), state(1)
    halved, doubled = {first}, [second]
    f = sj.compile(lambda s: State(s.w * (0.5 if s in halved else 2 if s in doubled else 1)), backend=backend)
    assert [f(s).w.item() for s in (state(1), state(1), first, second)] == [1, 1, 0.5, 2]


@backends
def test_an_instance_that_is_passed_twice_is_one_object(backend):
    f = sj.compile(lambda s, t: State(s.w * (2 if s is t else 3)), backend=backend)
    a, b = state(1), state(10)
    assert [f(*pair).w.item() for pair in [(a, b), (b, a), (a, a), (b, b)]] == [3, 30, 2, 20]


@backends
def test_a_captured_instance_leaves_the_others_to_be_taken_by_their_fields(backend):
    start = state(1)
    f = sj.compile(lambda s, origin: State(s.w + origin.w + start.w), backend=backend)
    s = state(0)
    for _ in range(3):
        s = f(s, start)
    with hit(f):
        assert f(s, start).w.item() == 8


@backends
def test_an_instance_may_refer_to_itself(backend):
    def cyclic(w):
        s = State(w)
        s.other = s
        return s

    step = sj.compile(lambda s: State(s.other.w * 2), backend=backend)
    loss = sj.compile(lambda s: (s.other.w**2).sum(), backend=backend)
    for value in (1.0, 2.0, 3.0):
        assert step(cyclic(sj.tensor(value))).w.item() == 2 * value
        assert grad(lambda w: loss(cyclic(w)))(value) == 2 * value
    assert_close(vmap(lambda w: loss(cyclic(w)))(np.arange(3.0)), [0, 1, 4])


@backends
def test_a_function_that_needs_the_values_of_an_ndarray_field_runs_eagerly(backend):
    f = sj.compile(lambda s: (s.w * np.asarray(s.other)).sum(), backend=backend)

    def slope(scale):
        return grad(lambda w: f(State(w, np.array([scale]))))(1.0)

    assert slope(2.0) == 2
    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        assert [slope(3.0), slope(4.0)] == [3, 4]
    assert "a dataclass's fields" in f.jit_debug_info()


def test_a_cycle_is_handed_on_as_aux_and_refused_as_an_argument():
    parent = State(np.ones(2))
    parent.other = [State(sj.tensor(1.0), parent)]
    slope, aux = grad(lambda x: (x**2, parent), has_aux=True)(3.0)
    assert slope == 6 and aux is parent
    with pytest.raises(TypeError, match=r"args\[0\].other is State"):
        grad(lambda s: s.w * s.other.w.sum())(State(1.0, parent))
