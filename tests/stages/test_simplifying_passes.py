"""Each simplifying pass does its own job, and leaves the graph's value as it was."""

import numpy as np
import pytest
from graph_examples import VECTOR, wasteful_graph
from harness import assert_close, leaf, normal, operations, stages

import stagejit as sj
from stagejit.fuse.lowering import lower
from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.lint import lint
from stagejit.ir.primitive import Family, Primitive
from stagejit.ops.arithmetic import add
from stagejit.stages import passes


@pytest.mark.parametrize(
    ("run_pass", "left"),
    [
        (passes.remove_dead_code, "mul tanh tanh add mul"),
        (passes.merge_common_subexpressions, "exp mul tanh add mul"),
        (passes.fold_constants, "exp tanh tanh add mul"),
        (passes.renumber, "exp mul tanh tanh add mul"),
        (passes.simplify, "tanh add mul"),
        (lambda graph: lower(graph, True), "tanh add mul"),
    ],
)
def test_each_pass_runs_alone(run_pass, left):
    graph = wasteful_graph()
    lint(graph)
    result = run_pass(graph)
    lint(result)
    assert operations(result) == left.split()
    assert_close(evaluate_graph(result, [normal(3)])[0], 12 * np.tanh(normal(3)))
    assert str(graph) == str(wasteful_graph())


def test_renumbering_is_canonical():
    graph = wasteful_graph()
    copy = passes.renumber(graph)
    assert str(copy) == str(graph)
    assert {x.output for x in copy.nodes}.isdisjoint(x.output for x in graph.nodes)


def test_array_attributes_merge_by_content(monkeypatch):
    monkeypatch.setattr("stagejit.ir.primitive.PRIMITIVES", {})
    shift = Primitive("shift", Family.ELEMENTWISE, lambda x, by: x.type, lambda x, by: x + by, None)
    builder = GraphBuilder()
    x = builder.input(VECTOR)
    a, b, c = (builder(shift, x, by=np.array(by)) for by in ([1.0, 2, 3], [1.0, 2, 3], [1.0, 2, 4]))
    merged = passes.merge_common_subexpressions(builder.finish([builder(add, builder(add, a, b), c)]))
    lint(merged)
    assert operations(merged).count("shift") == 2
    assert_close(evaluate_graph(merged, [np.zeros(3)])[0], [3, 6, 10])


def test_repeated_work_shrinks_to_six_nodes():
    def fn(x, y):
        w = (x + y) * (x + y) * (x + y)
        return (x + y) * (x + y) * (x + y) + (np.tanh(w) + np.tanh(w))

    arrays = normal(3), normal(3, seed=1)
    trace, _ = sj.trace(fn, arrays)
    merged = passes.merge_common_subexpressions(trace.graph)
    lint(merged)
    assert (len(trace.graph.nodes), len(merged.nodes)) == (14, 6)
    assert_close(evaluate_graph(merged, arrays)[0], fn(*arrays))
    assert len(operations(stages(sj.compile(fn).graph_for(*map(leaf, arrays)))[0])) == 6
