"""One trace serves many sizes, and equals eager at each of them to second order."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stagejit as sj
from property_tests.harness import BACKENDS, eager, examples
from stagejit.testing import assert_compiled
from stagejit.testing.program import assert_agree, derivatives
from stagejit.testing.writers import resizable_program

ROWS = st.lists(st.integers(8, 70), min_size=4, max_size=4, unique=True)


@pytest.mark.parametrize(("backend", "count"), [(name, 40 if name == "numpy" else 10) for name in BACKENDS])
def test_a_program_equals_eager_at_every_size(backend, count):
    generalised = []

    @examples(count)
    @given(st.integers(0, 2**32), ROWS, st.booleans())
    def check(seed, sizes, by_outputs):
        with_rows = resizable_program(Random(seed))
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
