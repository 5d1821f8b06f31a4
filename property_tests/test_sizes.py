"""One trace serves many sizes, and equals eager at each of them to second order."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stagejit as sj
from property_tests.harness import BACKENDS, eager, examples, programs_with
from stagejit.testing import assert_compiled
from stagejit.testing.program import assert_agree, derivatives
from stagejit.testing.writers import resizable_program

ROWS = st.lists(st.integers(6, 60), min_size=4, max_size=4, unique=True)
SHORTENING = {"pool", "windows", "diff"}


@pytest.mark.parametrize(("backend", "count"), [(name, 28 if name == "numpy" else 7) for name in BACKENDS])
def test_a_program_equals_eager_at_every_size(backend, count):
    generalised = []

    @examples(count)
    @given(st.integers(0, 2**32), ROWS, st.booleans())
    def check(seed, sizes, by_outputs):
        with_rows, fewest = resizable_program(Random(seed))
        sizes = [fewest + each for each in sizes]
        compiled = sj.compile(with_rows(sizes[0]).function, backend=backend)
        for position, program in enumerate(map(with_rows, sizes)):
            other_data = program.arguments(program.tensors(draw=1))
            if position >= 2:
                generalised.append(compiled.has_trace_for(*other_data))
            compiled.graph_for(*other_data)
            if position >= 1:
                with assert_compiled(compiled):
                    actual = derivatives(program, compiled, program.tensors(), by_outputs)
                assert_agree(program, actual, eager(program, by_outputs))

    check()
    # The rest relate their sizes in ways that symbols can't express, and get a trace for each.
    assert sum(generalised) > len(generalised) / 2


@pytest.mark.parametrize(("backend", "count"), [(name, 12 if name == "numpy" else 4) for name in BACKENDS])
def test_a_program_equals_eager_as_its_sizes_shrink_to_one(backend, count):
    """The general trace is made at a size where no extent is near 1, so only its guards can keep it from misuse."""
    reached = set()
    for made in programs_with(SHORTENING, count, resizable_program, lambda made: made.with_rows(made.fewest_rows)):
        is_grid = made.with_rows(100).leaves[0].shape == (100, 100)
        compiled = sj.compile(made.with_rows(made.fewest_rows).function, backend=backend)
        for spare in (9, 8):
            program = made.with_rows(made.fewest_rows + spare)
            compiled.graph_for(*program.arguments(program.tensors(draw=1)))
        for spare in (3, 1, 0):
            program = made.with_rows(made.fewest_rows + spare)
            other_data = program.arguments(program.tensors(draw=1))
            is_general = compiled.has_trace_for(*other_data)
            reached.add("a new trace" if not is_general else "a small grid" if is_grid else "a small size")
            compiled.graph_for(*other_data)
            with assert_compiled(compiled):
                actual = derivatives(program, compiled, program.tensors())
            assert_agree(program, actual, eager(program))
    assert reached >= {"a new trace", "a small grid"}
