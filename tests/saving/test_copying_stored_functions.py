"""Copies and pickles of loaded and traced functions."""

import copy
import io
import pickle
from collections import namedtuple

import numpy as np
import pytest
from harness import assert_close, hit, leaf

import stagejit as sj

Pair = namedtuple("Pair", ["first", "second"])
copiers = pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])


def loaded(fn, *calls):
    compiled, buffer = sj.compile(fn), io.BytesIO()
    for args in calls:
        compiled(*args)
    sj.save(compiled, buffer)
    return sj.load(io.BytesIO(buffer.getvalue()))


@copiers
@pytest.mark.parametrize("has_run", [False, True])
def test_a_copy_of_a_loaded_function_has_tensors_of_its_own(copied, has_run):
    w, b, x = leaf(2.0), leaf(5.0), np.arange(4.0)
    original = loaded(lambda p: (p.first * w**2).sum() + b, *([Pair(np.ones(size), None)] for size in (2, 3)))
    if has_run:
        original(Pair(x, None))
    twin = copied(original)
    with sj.no_grad():
        twin.captured[0][...] = 3
    with hit(twin):
        y = twin(Pair(x, None))
    y.backward()
    assert [y.item(), original(Pair(x, None)).item()] == [59, 29]
    assert [each.grad.item() for each in twin.captured] == [36, 1]
    assert [each.grad for each in original.captured] == [None, None]


@copiers
def test_an_optimiser_that_is_copied_with_it_trains_the_copy(copied):
    w = leaf(4.0)
    original = loaded(lambda: w**2, [])
    twin, optimizer = copied((original, sj.optim.SGD(original.captured, lr=0.25)))
    twin().backward()
    optimizer.step()
    assert [twin().item(), original().item()] == [4, 16]


@copiers
def test_a_frozen_tensor_stays_frozen(copied):
    w = leaf(4.0)
    original = loaded(lambda: w**2, [])
    original.captured[0].requires_grad_(False)
    y = copied(original)()
    assert (y.item(), y.requires_grad) == (16, False)


@copiers
def test_a_copy_goes_on_accumulating_its_grad(copied):
    w = leaf(4.0)
    original = loaded(lambda: (w**2).backward(), [], [])
    twin = copied(original)
    twin()
    assert [twin.captured[0].grad.item(), original.captured[0].grad.item()] == [24, 16]


def test_what_holds_a_trace_can_be_deep_copied():
    trace, _ = sj.trace(np.sin, [np.zeros(2)])
    assert_close(copy.deepcopy({"trace": trace})["trace"](np.ones(2)), np.sin(np.ones(2)))
