"""Compiled equals eager equals JAX, to third order."""

from dataclasses import replace
from functools import partial
from itertools import cycle, product

import pytest
import quick_xla
from extras import optional
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import stagejit as sj
from property_tests.harness import BACKENDS, eager, examples, live_steps, programs_with, staged, whole
from stagejit.testing import programs
from stagejit.testing.operations import BEFORE_WHERE, LINEAR_ALGEBRA, SINGULAR, WINDOWED, Library
from stagejit.testing.program import assert_agree, derivatives, loss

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


@examples(12)
@given(programs())
def test_compiled_equals_eager_equals_jax(program):
    expected = jax_derivatives(program)
    assert_agree(program, eager(program), expected)
    assert_agree(program, staged(program, nderivs=3)(), expected)


@pytest.mark.parametrize("operation", [*WINDOWED, *LINEAR_ALGEBRA])
def test_each_window_and_routine_equals_jax_within_a_program(operation):
    for program, backend in zip(programs_with({operation}, 1), cycle(BACKENDS[::-1])):
        program = replace(program, backwards=program.backwards[:2])  # JAX is slow to compile a third order of these
        expected = jax_derivatives(program)
        assert_agree(program, eager(program), expected)
        assert_agree(program, staged(program, backend=backend)(), expected)


def test_no_nan_leaves_an_unselected_branch():
    """`assert_agree` refuses any NaN. Each of `SINGULAR` makes one, or an infinity, where its operand is below -0.1."""
    reached, modes = set(), cycle(product([staged, whole], [False, True]))
    for program, (compile_, by_outputs) in zip(programs_with({"nan_branch"}, 24), modes):
        assert_agree(program, compile_(program, by_outputs, backend="numpy")(), eager(program, by_outputs))
        for step in (step for step in live_steps(program) if step.operation == "nan_branch"):
            (operand,) = replace(program, outputs=step.operands[:1]).function(*program.arguments(program.tensors()))
            if operand.requires_grad and (operand < -0.1).any():
                reached.update(step.options.values())
    assert reached == {*SINGULAR, *BEFORE_WHERE}


@pytest.mark.parametrize("operations", [WINDOWED, LINEAR_ALGEBRA, {"nan_branch"}], ids=["window", "algebra", "nan"])
def test_the_strategy_reaches(operations):
    """The other properties draw from `programs()`, which leans towards the writer's first choices."""
    search = settings(examples(500), phases=[Phase.generate])
    find(programs(), lambda program: any(x.operation in operations for x in live_steps(program)), settings=search)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "numpy"])
@examples(24)
@given(programs(), st.sampled_from([staged, whole]), st.booleans(), st.sampled_from([True, True, False]))
def test_native_code_equals_eager(backend, program, compile_, by_outputs, optimize):
    compiled = compile_(program, by_outputs, optimize=optimize, backend=backend)
    assert_agree(program, compiled(), eager(program, by_outputs))


@examples(48)
@given(programs(), st.booleans())
def test_stages_equal_eager(program, by_outputs):
    """With no machine code to wait for, this can try many more programs."""
    assert_agree(program, staged(program, by_outputs, backend="numpy")(), eager(program, by_outputs))


@examples(28)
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
