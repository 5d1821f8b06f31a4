"""Compiled equals eager equals JAX, to third order."""

from dataclasses import replace
from functools import partial

import pytest
import quick_xla
from extras import optional
from hypothesis import given
from hypothesis import strategies as st

import stagejit as sj
from property_tests.harness import BACKENDS, eager, examples, staged, whole
from stagejit.testing import programs
from stagejit.testing.program import Library, assert_agree, derivatives, loss

jax, jnp, jax_special = map(optional, ["jax", "jax.numpy", "jax.scipy.special"])

JAX = Library(jnp, jax_special, lambda x: jax.lax.stop_gradient(x))


def jax_derivatives(program):
    def outputs(leaves):
        leaves = [x if leaf.requires_grad else JAX.detach(x) for x, leaf in zip(leaves, program.leaves)]
        return program.function(*program.arguments(leaves, JAX), lib=JAX)

    def one_more_order(earlier, backward, leaves):
        def total(leaves):
            found = earlier(leaves)
            return loss(backward, found, JAX), found

        gradients, found = jax.grad(total, has_aux=True)(leaves)
        return [*found, *(gradients[index] for index in backward.by)]

    function = outputs
    for backward in program.backwards:
        function = partial(one_more_order, function, backward)
    with jax.enable_x64():
        # One unoptimised compilation is far quicker than one for each operation.
        return jax.jit(function, compiler_options=quick_xla.OPTIONS)(program.arrays())


@examples(18)
@given(programs())
def test_compiled_equals_eager_equals_jax(program):
    expected = jax_derivatives(program)
    assert_agree(program, eager(program), expected)
    assert_agree(program, staged(program, nderivs=3)(), expected)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "numpy"])
@examples(24)
@given(programs(), st.sampled_from([staged, whole]), st.booleans(), st.sampled_from([True, True, False]))
def test_native_code_equals_eager(backend, program, compile_, by_outputs, optimize):
    compiled = compile_(program, by_outputs, optimize=optimize, backend=backend)
    assert_agree(program, compiled(), eager(program, by_outputs))


@examples(60)
@given(programs(), st.booleans())
def test_stages_equal_eager(program, by_outputs):
    """With no machine code to wait for, this can try many more programs."""
    assert_agree(program, staged(program, by_outputs, backend="numpy")(), eager(program, by_outputs))


@examples(40)
@given(programs(), st.booleans())
def test_whole_steps_equal_eager(program, by_outputs):
    assert_agree(program, whole(program, by_outputs, backend="numpy")(), eager(program, by_outputs))


@examples(60)
@given(programs(), st.booleans())
def test_a_compiled_gradient_can_be_differentiated_from_outside(program, by_outputs):
    inner = replace(program, backwards=program.backwards[:1])
    outer = replace(program, prelude=(), backwards=program.backwards[1:])

    def gradients(*leaves):
        return derivatives(inner, program.function, leaves, create_graph=True)

    compiled = sj.compile(gradients, backend="numpy")
    actual, expected = (derivatives(outer, each, program.tensors(), by_outputs) for each in (compiled, gradients))
    assert "fallback" not in compiled.jit_debug_info()
    assert_agree(program, actual, expected)


@examples(60)
@given(programs())
def test_the_same_edges_are_null_as_eagerly(program):
    """The other properties take None for zeros, but to an optimiser they differ."""

    def edges(function):
        leaves = program.tensors()
        outputs = function(*program.arguments(leaves))
        targets = [x for x in (*leaves, *outputs) if x.requires_grad]
        return [
            x.requires_grad and [g is None for g in sj.grad(x.sum(), targets, retain_graph=True, allow_unused=True)]
            for x in outputs
        ]

    assert edges(sj.compile(program.function, backend="numpy")) == edges(program.function)
