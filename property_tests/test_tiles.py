"""Row tiles and threads give what the reference interpreter gives, and give it bit for bit every time."""

import sys
import threading
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stagejit as sj
from property_tests.harness import eager, examples, staged, whole
from property_tests.machine import Machine, running_on
from stagejit.backends.cpu import target
from stagejit.backends.cpu.product_schedule import CopyingProduct, streams_right
from stagejit.backends.cpu.regions import CYCLES_PER_THREAD
from stagejit.backends.cpu.threads import POOL
from stagejit.fuse.loop_ir import Product
from stagejit.testing import programs
from stagejit.testing.program import assert_agree
from stagejit.testing.writers import row_program

MACHINES = {
    "1 thread": Machine(1),
    "2 threads, as shipped": Machine(2, CYCLES_PER_THREAD, target.core_cache_bytes()),
    "3 threads, AVX-512": Machine(3, vectors_like=target.AVX512),
    "5 threads, NEON": Machine(5, vectors_like=target.NEON),
    "5 threads": Machine(5, cycles_per_thread=2000),
}


def row_programs(salt):
    """Uniform draws: Hypothesis's own lean so far towards the first choices that few programs would tile."""
    return st.integers(0, 2**32).map(lambda seed: row_program(Random(f"{salt}{seed}")))


def paths_of(task):
    if task.rows == 1:
        return set()
    launches = [member.launch for member in task.members]
    reached = {
        "several tiles": task.rows > task.parts * (task.tile.usual + task.tile.least),
        "threads": task.parts > 1,
        "a ragged tile": task.rows % task.tile.least > 0,
        "a chain with a product": len(launches) > 1 and any(isinstance(x, Product) for x in launches),
        "a buffer private to a tile": bool(task.local),
        "a sum over rows": bool(task.setup),
    }
    return {name for name, happened in reached.items() if happened}


def bits(tensors):
    return [x.detach().numpy().tobytes() for x in tensors]


@pytest.mark.parametrize("name", MACHINES)
def test_tiles_equal_the_reference_and_repeat(name):
    machine, reached = MACHINES[name], set()

    @examples(24)
    @given(row_programs(salt=name), st.sampled_from([staged, whole]))
    def check(program, compile_):
        with running_on(machine) as tasks:
            run = compile_(program)
            first, second = run(), run()
        assert_agree(program, first, compile_(program, backend="numpy")())
        assert bits(first) == bits(second)
        reached.update(*map(paths_of, tasks))

    check()
    assert reached >= {"a ragged tile", "a chain with a product", "a buffer private to a tile", "a sum over rows"}
    assert ("threads" in reached) == (machine.threads > 1)
    assert "several tiles" in reached


@examples(14)
@given(programs(), st.sampled_from([2, 3, 5]))
def test_any_program_survives_being_cut_into_single_rows(program, threads):
    with running_on(Machine(threads, cycles_per_thread=1, cache_bytes=256)):
        actual = staged(program)()
    assert_agree(program, actual, eager(program))


@pytest.mark.parametrize("name", ["1 thread", "3 threads, AVX-512", "5 threads, NEON"])
def test_a_product_whose_right_operand_outgrows_the_cache(name):
    """Small integers make every sum exact. No size is a multiple of a block's."""
    left, right = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((403, 301), (301, 333)))
    with running_on(MACHINES[name]) as tasks:
        product = sj.compile(np.matmul)(left.astype(float), right.astype(float))
        assert any(streams_right(launch) for task in tasks for launch, _ in task.members)
    assert np.array_equal(product.numpy(), left @ right)


@pytest.mark.skipif(sys.platform == "win32", reason="its stack frames are kept small")
@pytest.mark.parametrize("name", ["1 thread", "3 threads, AVX-512", "5 threads, NEON"])
def test_a_product_of_few_rows_packs_for_itself(name):
    left, right = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((83, 301), (301, 333)))
    with running_on(MACHINES[name]) as tasks:
        product = sj.compile(lambda x, w: x @ w[:, 2:] + x @ w[::-1, :-2])(left.astype(float), right.astype(float))
        assert any(isinstance(launch, CopyingProduct) for task in tasks for launch, _ in task.members)
    assert np.array_equal(product.numpy(), left @ right[:, 2:] + left @ right[::-1, :-2])


def test_a_product_keeps_off_the_stack_if_threads_get_small_ones(monkeypatch):
    left, right = (np.random.default_rng(0).integers(-9, 9, shape) for shape in ((40, 301), (301, 333)))
    monkeypatch.setattr(POOL, "_has_small_stacks", False)
    usual = threading.stack_size(192 << 10)
    try:
        with running_on(MACHINES["1 thread"]) as tasks:
            product = sj.compile(np.matmul)(left.astype(float), right.astype(float))
    finally:
        assert threading.stack_size(usual) == 192 << 10
    assert {type(launch) for task in tasks for launch, _ in task.members} == {Product}
    assert np.array_equal(product.numpy(), left @ right)
