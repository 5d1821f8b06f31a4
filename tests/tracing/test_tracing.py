"""`sj.trace`, listings and the passes. A test's name gives its row in the table of behaviours."""

import numpy as np
import pytest
from harness import assert_close, derivatives, field, leaf, normal, operations, stages
from scipy.special import expit

import stagejit as sj
from stagejit.errors import LintError
from stagejit.fuse.groups import fusion_groups
from stagejit.fuse.lowering import lower
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Value
from stagejit.ir.interpreter import interpret
from stagejit.ir.lint import lint
from stagejit.ir.primitive import Family, Primitive
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import add, mul, neg
from stagejit.ops.transcendental import exp, tanh
from stagejit.stages import passes

VECTOR = Type(FLOAT64, (3,))


def test_row_1_listing_has_four_typed_nodes():
    for _ in range(2):
        x, y = leaf([0.4], np.float32), leaf([0.7], np.float32)
        trace, result = sj.trace(lambda x, y: expit(np.tanh(x * (x + y))), (x, y))
        assert str(trace.graph).splitlines() == [
            "inputs: %0: float32[1], %1: float32[1]",
            "%2: float32[1] = add(%0, %1)",
            "%3: float32[1] = mul(%0, %2)",
            "%4: float32[1] = tanh(%3)",
            "%5: float32[1] = sigmoid(%4)",
            "outputs: %5",
        ]
        assert operations(trace) == ["add", "mul", "tanh", "sigmoid"]
        assert_close(result, [expit(np.tanh(0.44))], 1e-6)


def test_row_1_matrix_product_is_one_node():
    trace, result = sj.trace(lambda a, b: a @ b, (normal(2, 3), normal(3, 4)))
    assert operations(trace) == ["matmul"]
    assert_close(result, normal(2, 3) @ normal(3, 4))


def test_row_2_listing_shows_every_stage():
    w = leaf([2.0])
    trace, _ = sj.trace(lambda x: x * w, (leaf([3.0]),), nderivs=2)
    assert [line for line in str(trace).splitlines() if line.startswith("stage")] == ["stage 0", "stage 1", "stage 2"]
    first, second, third = stages(trace)
    assert first.splitlines() == [
        "  inputs: %0: float64[1]",
        "  captured: %1: float64[1]",
        "  %2: float64[1] = mul(%0, %1)",
        f"  saved: {', '.join(field(first, 'saved'))}",
        "  outputs: %2",
    ]
    assert sorted(field(first, "saved")) == ["%0", "%1"]
    # Stage 1 maps g to (g w, g x), and stage 2 maps two cotangents to those of g, x and w.
    counts = [[len(field(x, name)) for name in ("inputs", "captured", "saved", "outputs")] for x in (second, third)]
    assert counts == [[1, 2, 3, 2], [2, 3, 0, 3]]


def wasteful_graph():
    builder = GraphBuilder()
    x = builder.input(VECTOR)
    builder(exp, x)
    six = builder(mul, Constant(np.array(2.0)), Constant(np.array(3.0)))
    return builder.finish([builder(mul, builder(add, builder(tanh, x), builder(tanh, x)), six)])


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
def test_row_3_each_pass_runs_alone(run_pass, left):
    graph = wasteful_graph()
    lint(graph)
    result = run_pass(graph)
    lint(result)
    assert operations(result) == left.split()
    assert_close(interpret(result, [normal(3)])[0], 12 * np.tanh(normal(3)))
    assert str(graph) == str(wasteful_graph())


def test_row_3_renumbering_is_canonical():
    graph = wasteful_graph()
    copy = passes.renumber(graph)
    assert str(copy) == str(graph)
    assert {x.output for x in copy.nodes}.isdisjoint(x.output for x in graph.nodes)


def test_row_3_fusion_groups_a_chain():
    groups = fusion_groups(lower(wasteful_graph(), True))
    assert [[node.primitive.name for node in group] for group in groups] == [["tanh", "add", "mul"]]


def test_row_3_array_attributes_merge_by_content(monkeypatch):
    monkeypatch.setattr("stagejit.ir.primitive.PRIMITIVES", {})
    shift = Primitive("shift", Family.ELEMENTWISE, lambda x, by: x.type, lambda x, by: x + by, None)
    builder = GraphBuilder()
    x = builder.input(VECTOR)
    a, b, c = (builder(shift, x, by=np.array(by)) for by in ([1.0, 2, 3], [1.0, 2, 3], [1.0, 2, 4]))
    merged = passes.merge_common_subexpressions(builder.finish([builder(add, builder(add, a, b), c)]))
    lint(merged)
    assert operations(merged).count("shift") == 2
    assert_close(interpret(merged, [np.zeros(3)])[0], [3, 6, 10])


def test_row_3_lint_rejects_a_use_before_its_definition():
    graph = wasteful_graph()
    with pytest.raises(LintError, match=r"node 0 \(mul\).*before its definition"):
        lint(Graph(graph.inputs, graph.nodes[::-1], graph.outputs))


def test_row_3_lint_rejects_a_value_of_a_later_stage():
    builder = GraphBuilder(0, [Value(VECTOR, stage=1)])
    with pytest.raises(LintError, match="later stage"):
        lint(builder.finish([builder(neg, builder.inputs[0])]))


def test_row_4_repeated_work_shrinks_to_six_nodes():
    def fn(x, y):
        w = (x + y) * (x + y) * (x + y)
        return (x + y) * (x + y) * (x + y) + (np.tanh(w) + np.tanh(w))

    arrays = normal(3), normal(3, seed=1)
    trace, _ = sj.trace(fn, arrays)
    merged = passes.merge_common_subexpressions(trace.graph)
    lint(merged)
    assert (len(trace.graph.nodes), len(merged.nodes)) == (14, 6)
    assert_close(interpret(merged, arrays)[0], fn(*arrays))
    assert len(operations(stages(sj.compile(fn).graph_for(*map(leaf, arrays)))[0])) == 6


def test_row_5_constants_are_snapshots():
    constant = np.array([1.0, 2.0])
    trace, _ = sj.trace(lambda x: x * constant, (np.ones(2),))
    constant[:] = 9
    assert_close(trace(np.full(2, 3.0)), [3, 6])


def test_row_5_a_called_trace_differentiates_to_its_nderivs():
    trace, _ = sj.trace(lambda x: x**4, (leaf(1.0),), nderivs=2)
    x = leaf(2.0)
    assert derivatives(trace(x), x, 2) == [32, 48]
    with pytest.raises(RuntimeError, match="nderivs=3"):
        derivatives(trace(x), x, 3)


def test_row_5_parameters_are_inputs():
    class Scale:
        def __init__(self):
            self.weight = leaf(2.0)

        def __call__(self, x):
            return self.weight * x

    module = Scale()
    trace, _ = sj.trace(module, (leaf(3.0),), nderivs=1)
    assert len(trace.graph.inputs) == 2
    with sj.no_grad():
        module.weight += 5
    y = trace(leaf(3.0))
    assert (y.item(), sj.grad(y, module.weight)[0].item()) == (21, 3)
