"""`vmap` equals a loop, with backward passes inside and outside of it, and `sj.compile` on either side."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import stagejit as sj
from property_tests.harness import BACKENDS, examples
from stagejit.testing import programs
from stagejit.testing.program import Backward, assert_agree, derivatives, loss

SIZE = 3


def with_outer_gradients(found, leaves):
    total = loss(Backward(tuple(range(len(found))), "curved", ()), found)
    live = [x for x in leaves if x.requires_grad]
    gradients = sj.grad(total, live, allow_unused=True) if total.requires_grad else [None] * len(live)
    return [*found, *(np.zeros_like(x) if g is None else g for x, g in zip(live, gradients))]


@examples(8)
@given(programs(), st.integers(0, 255), st.sampled_from(BACKENDS))
def test_vmap_equals_a_loop(program, choice, backend):
    count = len(program.leaves)
    dims = [0 if choice >> at & 1 or at == choice % count else None for at in range(count)]
    batches = zip(*(program.arrays(draw) for draw in range(SIZE)))
    leaves = [
        sj.tensor(x[0] if dim is None else np.stack(x), requires_grad=leaf.requires_grad)
        for x, dim, leaf in zip(batches, dims, program.leaves)
    ]

    def tower(function):
        return lambda *own: derivatives(program, function, own, create_graph=True)

    rows = [tower(program.function)(*(x if dim is None else x[i] for x, dim in zip(leaves, dims))) for i in range(SIZE)]
    expected = with_outer_gradients([np.stack(column) for column in zip(*rows)], leaves)

    inside = sj.compile(program.function, backend=backend)
    mapped = sj.func.vmap(tower(program.function), dims)
    outside = sj.compile(mapped, backend=backend)
    for compiled, fn in [(None, mapped), (inside, sj.func.vmap(tower(inside), dims)), (outside, outside)]:
        if compiled is None:
            found = fn(*leaves)
        else:
            fn(*leaves)
            with sj.testing.assert_compiled(compiled):
                found = fn(*leaves)
        assert_agree(program, with_outer_gradients(found, leaves), expected)
