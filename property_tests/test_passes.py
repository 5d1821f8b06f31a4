"""Each pass keeps a graph well formed and preserves its results; those before lowering, its derivatives too."""

from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from property_tests.harness import examples
from stagejit.eager.handle import read
from stagejit.eager.tape import record
from stagejit.eager.tensor import wrap
from stagejit.fuse import lowering
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.lint import lint
from stagejit.stages import passes
from stagejit.testing import programs
from stagejit.testing.program import assert_agree, derivatives
from stagejit.trace import trace_function

PASSES = [
    passes.remove_dead_code,
    passes.renumber,
    passes.merge_common_subexpressions,
    passes.fold_constants,
    passes.simplify,
]
LOWERINGS = {
    "apply_lowerings": lowering.apply_lowerings,
    "push_slices": lambda graph: lowering.push_slices(passes.remove_dead_code(graph)),
    "lower": partial(lowering.lower, optimize=True),
    "lower_unoptimised": partial(lowering.lower, optimize=False),
}


def traced(program, orders):
    """The graph of a program and its first derivatives, which have the pads and broadcasts that rewrites look for."""
    inner = replace(program, backwards=program.backwards[:orders])

    def function(*leaves):
        # A leaf that is returned as it came would be no output of the graph.
        return [-leaves[0], *derivatives(inner, program.function, leaves, create_graph=True)]

    trace = trace_function(function, tuple(program.tensors()), {})
    lint(trace.graph)
    return trace.graph, [each.operand for each in trace.inputs]


def on_the_tape(graph, operands, *leaves):
    with np.errstate(all="ignore"):  # an unselected branch may be NaN
        return list(map(wrap, apply_graph(record, graph, [read(leaves[operand]) for operand in operands])))


@examples(40)
@given(programs(), st.integers(0, 1), st.booleans())
def test_each_pass_preserves_results_and_derivatives(program, orders, by_outputs):
    before, operands = traced(program, orders)
    outer = replace(program, prelude=(), backwards=program.backwards[orders:])

    def results(graph):
        return derivatives(outer, partial(on_the_tape, graph, operands), program.tensors(), by_outputs)

    expected = results(before)
    for pass_ in PASSES:
        after = pass_(before)
        lint(after)
        assert_agree(program, results(after), expected)


@examples(80)
@given(programs(), st.integers(0, 2))
def test_each_lowering_preserves_results(program, orders):
    before, operands = traced(program, orders)
    arrays = [program.arrays()[operand] for operand in operands]
    expected = evaluate_graph(before, arrays)
    for lower in LOWERINGS.values():
        after = lower(before)
        lint(after)
        assert_agree(program, evaluate_graph(after, arrays), expected)
