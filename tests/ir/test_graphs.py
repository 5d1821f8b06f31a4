"""Graphs that are built by hand: copying them, running them, and what lint rejects."""

import numpy as np
import pytest
from graph_examples import VECTOR, wasteful_graph

from stagejit.backends import build
from stagejit.errors import LintError
from stagejit.ir.graph import Graph, GraphBuilder, Value
from stagejit.ir.lint import lint
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import add, integer_power, mul, neg
from stagejit.ops.shaping import sum_


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_graph_is_built_copied_linted_and_run(backend):
    builder = GraphBuilder()
    cubes = builder(integer_power, builder.input(Type(FLOAT64, (2, 3))), exponent=3)
    graph = builder.finish([builder(sum_, builder(add, builder(mul, cubes, np.arange(3.0)), 0.5), axes=(1,))])
    other = GraphBuilder()
    duplicate = other.finish(other.inline(graph, [other.input(value.type) for value in graph.inputs]))
    lint(duplicate)
    assert str(duplicate) == str(graph)
    (result,) = build(backend, duplicate, 1, True).run(np.arange(6.0).reshape(2, 3))
    assert result.tolist() == [1 + 16 + 1.5, 64 + 250 + 1.5]


def test_lint_rejects_a_use_before_its_definition():
    graph = wasteful_graph()
    with pytest.raises(LintError, match=r"node 0 \(mul\).*before its definition"):
        lint(Graph(graph.inputs, graph.nodes[::-1], graph.outputs))


def test_lint_rejects_a_value_of_a_later_stage():
    builder = GraphBuilder(0, [Value(VECTOR, stage=1)])
    with pytest.raises(LintError, match="later stage"):
        lint(builder.finish([builder(neg, builder.inputs[0])]))
