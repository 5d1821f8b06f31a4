"""Generated loops and branches, against their unrolled form and against JAX."""

from functools import partial
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from harness import as_tensors, assert_towers_close, gradient_tower, on_hits
from quick_xla import compile_quickly

import stagejit as sj
from property_tests.harness import BACKENDS, seeds
from property_tests.loops import ROLLED, UNROLLED, library, loop_over_rows, nested_loops
from property_tests.machine import Machine, running_on


def tower(fn, program, draw=0):
    return gradient_tower(fn, as_tensors(program.arrays(draw)), 2)


def second_gradients(fn, *tensors):
    first = sj.grad(fn(*tensors), tensors, create_graph=True)
    return sj.grad(sum(np.sin(x).sum() for x in first), tensors)


def assert_all_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=1e-9, atol=1e-11, equal_nan=False)


@pytest.mark.parametrize("seed", seeds(10))
def test_loops_equal_their_unrolled_form(seed):
    program, backend = nested_loops(Random(seed)), BACKENDS[seed % len(BACKENDS)]
    rolled, unrolled = partial(program.loss, ROLLED), partial(program.loss, UNROLLED)
    staged = on_hits(rolled, backend)
    for draw in range(2):  # the counts and the branches differ
        expected = tower(unrolled, program, draw)
        assert_towers_close(tower(rolled, program, draw), expected)
        assert_towers_close(tower(staged, program, draw), expected)
    assert staged.compiled.misses == 1


@pytest.mark.parametrize("seed", seeds(6))
def test_examples_with_their_own_counts_equal_a_loop_over_them(seed):
    program = nested_loops(Random(100 + seed))
    examples = [program.arrays(draw) for draw in range(3)]
    arrays = [*(np.stack([x[at] for x in examples]) for at in range(2)), *examples[0][2:]]

    def one_by_one(a, b, *weights):
        return sum(program.loss(UNROLLED, x, y, *weights) for x, y in zip(a, b))

    def mapped(*tensors):
        return sj.func.vmap(partial(program.loss, ROLLED), (0, 0, None, None))(*tensors).sum()

    expected = second_gradients(one_by_one, *as_tensors(arrays))
    assert_all_close(second_gradients(mapped, *as_tensors(arrays)), expected)
    whole = on_hits(partial(second_gradients, mapped), BACKENDS[seed % len(BACKENDS)])
    assert_all_close(whole(*as_tensors(arrays)), expected)


@pytest.mark.parametrize("seed", seeds(4))
def test_derivatives_in_both_modes_equal_those_of_jax(seed, monkeypatch):
    """JAX has no reverse mode for a `while_loop`, so it takes the second derivative along a direction forward."""
    jax = pytest.importorskip("jax")
    compile_quickly(monkeypatch)
    program = nested_loops(Random(200 + seed))
    point, direction = program.arrays(), program.arrays(draw=1)
    control = SimpleNamespace(**vars(jax.lax), checkpoint=jax.checkpoint)

    def along(lib, distance):
        return program.loss(lib, *(x + distance * step for x, step in zip(point, direction)))

    with jax.enable_x64(True):
        expected = jax.jit(jax.jacfwd(jax.jacfwd(partial(along, library(jax.numpy, control, jax.grad)))))(0.0)
    modes = Random(seed).choices([sj.func.grad, sj.func.jacfwd], k=2)
    actual = on_hits(modes[0](modes[1](partial(along, ROLLED))), BACKENDS[seed % len(BACKENDS)])(np.zeros(()))
    assert actual.item() == pytest.approx(float(expected), rel=1e-9, abs=1e-11)


def test_threads_that_share_the_rows_of_a_loop_agree_with_the_unrolled_form():
    divided = 0
    for seed in seeds(6):
        print("seed", seed)
        program = loop_over_rows(Random(seed))
        expected = second_gradients(partial(program.loss, UNROLLED), *as_tensors(program.arrays()))
        with running_on(Machine(threads=2 + seed % 3)) as tasks:
            whole = on_hits(partial(second_gradients, partial(program.loss, ROLLED)), "cpu")
            assert_all_close(whole(*as_tensors(program.arrays())), expected)
        divided += sum(getattr(task.loop, "parts", 1) > 1 for task in tasks)
    assert divided, "no loop was divided among the threads"
