"""The tracer, `vmap` and `verify`'s sandbox share one interface, and nest as a stack."""

import numpy as np
import pytest
from harness import on_hits

import stagejit as sj
from stagejit.eager.handle import read
from stagejit.eager.interception import (
    EAGER,
    in_compiled_function,
    innermost,
    intercepting,
    is_intercepted,
    is_tracing,
    under_vmap,
)
from stagejit.errors import TracingError
from stagejit.func import vmap
from stagejit.verification.draws import Draws
from stagejit.verification.sandbox import Sandbox


def eagerly(fn, x):
    return fn(x)


def traced(fn, x):
    return sj.trace(fn, (x,))[1]


def sandboxed(fn, x):
    with intercepting(Sandbox(draws=Draws(0))):
        return fn(x)


def state():
    return is_intercepted(), under_vmap(), in_compiled_function(), is_tracing(), innermost().retains_graphs


@pytest.mark.parametrize("run", [eagerly, traced, sandboxed])
@pytest.mark.parametrize("maps", [0, 1, 2])
def test_the_predicates_see_through_any_number_of_vmaps(run, maps):
    seen = []

    def fn(x):
        seen.append(state())
        with intercepting(None):
            seen.append(state())
        return x

    for _ in range(maps):
        fn = vmap(fn)
    run(fn, sj.tensor(np.ones((2, 3))))
    is_compiled = run is not eagerly
    assert seen == [(is_compiled or maps > 0, maps > 0, is_compiled, run is traced, run is sandboxed), (False,) * 5]
    assert innermost() is EAGER


def test_a_value_belongs_to_the_innermost_vmap_that_maps_it():
    def outer(x):
        first = innermost()

        def inner(y):
            second = innermost()
            assert second.parent is first and first.parent is EAGER
            owners = [second.batcher_of([read(each)]) for each in (x, y, x * y, sj.tensor(1.0))]
            assert owners == [first, second, second, None]
            return x * y

        return vmap(inner)(np.array([1.0, 10.0]))

    assert vmap(outer)(np.array([2.0, 3.0])).tolist() == [[2, 20], [3, 30]]


def test_a_tensor_of_one_vmap_is_refused_in_its_sibling():
    kept = []
    vmap(lambda x: kept.append(2 * x))(np.ones(2))
    with pytest.raises(TracingError, match="made under vmap, and has escaped"):
        vmap(lambda x: x + kept[0])(np.ones(2))


@pytest.mark.parametrize("mark", [sj.traceable, lambda function: function], ids=["traceable", "opaque"])
def test_a_functions_backward_is_used_through_two_vmaps_and_a_trace(mark):
    @mark
    class Surrogate(sj.Function):
        """Its backward is that of x**3, so a gradient that came from the forward would show."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            return 3 * ctx.saved_tensors[0] ** 2 * g

    points = np.arange(6.0).reshape(2, 3)
    x, mapped = sj.tensor(points, requires_grad=True), vmap(vmap(Surrogate.apply))
    for y in (mapped(x), on_hits(mapped, "numpy")(x)):
        (first,) = sj.grad(y.sum(), x, create_graph=True)
        assert first.tolist() == (3 * points**2).tolist()
        assert sj.grad(first.sum(), x)[0].tolist() == (6 * points).tolist()
