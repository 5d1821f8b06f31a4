"""Checks tables of expressions against another library, with a whole table in one trace to save time."""

import numpy as np
from harness import array, as_tensors, assert_close, assert_same, normal, on_hits, weighted_sum

import stagejit as sj


def table(expressions, names, parameters):
    """A function of `parameters` that gives the value of each expression, with the modules in `names`."""
    return eval(f"lambda {parameters}: [{', '.join(expressions)}]", dict(names))


def assert_values(expressions, found, expected):
    for expression, actual, wanted in zip(expressions, found, expected, strict=True):
        try:
            assert_same(actual, wanted)
        except AssertionError as error:
            raise AssertionError(expression) from error


def assert_matches_in_every_mode(expressions, ours, theirs, arrays, mapped=True):
    """`ours` gives tensors with the values of `theirs`: eagerly, compiled and, with `mapped`, under `vmap`."""
    expected = theirs(*arrays)
    assert_values(expressions, ours(*as_tensors(arrays)), expected)
    assert_values(expressions, on_hits(ours, "cpu")(*arrays), expected)
    if mapped:
        others = [x * 0.75 if x.dtype.kind == "f" else x for x in arrays]
        batches = sj.func.vmap(ours)(*[np.stack(pair) for pair in zip(others, arrays)])
        assert_values(expressions, [x[1] for x in batches], expected)


def assert_derivatives_match_jax(ours, theirs, arrays):
    """Compares a gradient and a Hessian-vector product, which is taken in both modes, and compiled too."""
    import jax

    directions = tuple(normal(*x.shape, seed=3) for x in arrays)
    argnums = tuple(range(len(arrays)))
    with jax.enable_x64():
        slopes = jax.grad(lambda *xs: weighted_sum([jax.numpy.sin(y) for y in theirs(*xs)]), argnums)
        hessian_product = jax.jit(lambda *xs: jax.jvp(slopes, xs, directions))
        expected = hessian_product.lower(*arrays).compile({"xla_backend_optimization_level": 0})(*arrays)
    gradient = sj.func.grad(lambda *xs: weighted_sum([np.sin(y) for y in ours(*xs)]), argnums)

    def forward(*xs):
        return sj.func.jvp(gradient, xs, directions)

    def backward(*xs):
        found, pull_back = sj.func.vjp(gradient, *xs)
        return found, pull_back(directions)

    for run in (forward, on_hits(backward, "numpy")):
        for found, wanted in zip(run(*arrays), expected):
            for actual, other in zip(found, wanted, strict=True):
                assert_close(array(actual), np.asarray(other), 1e-8)
