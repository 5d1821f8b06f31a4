"""An update in place of a 0-d tensor warns just where NumPy's scalar would give another result."""

import warnings
from types import SimpleNamespace

import pytest

import stagejit as sj
import stagejit.numpy as np


def appended(x):
    t, times = x[0], []
    for _ in range(2):
        times.append((t, x))
        t += 1
    return times[0][0]


def renamed(x):
    start = t = x.sum()
    t *= 2
    return t - start


def passed(x):
    def advanced(t):
        t += 1
        return t

    start = x[0]
    return advanced(start) - start


def on_an_object(x):
    clock = SimpleNamespace(t=x[0], times=[])
    clock.times.append(clock.t)
    clock.t += 1
    return clock.times[0]


def enclosed(x):
    total = x[0]

    def add(term):
        nonlocal total
        total += term

    add(3)
    return total


def summed(x):
    total = x[0]
    for term in x:
        total += term
        x[1] += 0
    return total


def carried(x):
    def step(carry, term):
        total, count = carry
        total += term
        count += 1
        return (total, count), None

    return sj.func.scan(step, (x[0], 0), x)[0][0]


def updated_everywhere(x):
    alias = t = x[0]
    t[...] += 3
    return alias


RUNS = pytest.mark.parametrize("prepared", [lambda f: f, sj.compile], ids=["eager", "compiled"])


@RUNS
@pytest.mark.parametrize("program", [appended, renamed, passed, on_an_object])
def test_an_update_that_another_holder_sees_warns(program, prepared):
    with pytest.warns(UserWarning, match="t = t \\+ dt") as caught:
        prepared(program)(np.array([1.0, 2.0]))
    assert caught[0].filename == __file__


@RUNS
@pytest.mark.parametrize("program", [enclosed, summed, carried, updated_everywhere])
def test_other_updates_are_quiet(program, prepared):
    with warnings.catch_warnings(action="error"):
        assert prepared(program)(np.array([1.0, 2.0])) == 4
