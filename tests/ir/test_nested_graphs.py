"""Nodes with several results, graphs as attributes, and rules that are written as formulas."""

import numpy as np
import pytest
import scipy.special
from harness import all_modes, assert_close, backends, elementwise_derivatives, leaf, normal, on_hits, operations

import stagejit as sj
from stagejit.eager.graph_calls import call_on_tape
from stagejit.eager.handle import read
from stagejit.eager.tape import record
from stagejit.eager.tensor import wrap
from stagejit.errors import LintError
from stagejit.ir import primitive as records
from stagejit.ir.graph import Graph, GraphBuilder, with_sizes
from stagejit.ir.lint import lint
from stagejit.ir.primitive import Family, Primitive, Rules
from stagejit.ir.sizes import symbol
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import add, mul, stop_gradient, sub
from stagejit.ops.shaping import broadcast, filled, sum_
from stagejit.ops.transcendental import cos, sin
from stagejit.stages.calls import call


@pytest.fixture
def scratch_registry(monkeypatch):
    """Keeps a test's own primitives out of the registry that other tests are generated from."""
    monkeypatch.setattr(records, "PRIMITIVES", dict(records.PRIMITIVES))


def applied(primitive, x, **attrs):
    return tuple(map(wrap, record(primitive, read(x), **attrs)))


def cube_and_total(size=3):
    """x ** 3, and the sum of x ** 2 * stop_gradient(x)."""
    builder = GraphBuilder()
    x = builder.input(Type(FLOAT64, (size,)))
    square = builder(mul, x, builder(broadcast, x, shape=(size,)))
    total = builder(sum_, builder(mul, square, builder(stop_gradient, x)), axes=(0,))
    return builder.finish([builder(mul, square, x), total])


def calling(body):
    builder = GraphBuilder()
    return builder.finish(builder(call, builder.input(body.inputs[0].type), body=body))


@all_modes
def test_a_call_has_the_derivatives_of_its_graph(jit):
    body, x = calling(cube_and_total()), leaf([1.0, 2.0, -3.0])
    cube, total = jit(lambda x: applied(call, x, body=body))(x)
    assert_close(np.stack(elementwise_derivatives(cube, x, 3)), [[3, 12, 27], [6, 12, -18], [6, 6, 6]])
    assert_close(np.stack(elementwise_derivatives(total, x, 2)), [[2, 8, 18], [2, 4, -6]])


@all_modes
def test_a_call_is_batched_and_differentiated_inside_a_trace(jit):
    body, x = cube_and_total(), normal(4, 3)
    slopes = jit(sj.func.vmap(sj.func.grad(lambda x: applied(call, x, body=body)[0].sum())))
    assert_close(slopes(sj.tensor(x)), 3 * x**2)


def test_a_stored_graph_joins_a_trace_as_one_node_unless_the_tape_must_see_inside():
    body = cube_and_total()

    def fn(x):
        return wrap(call_on_tape(body, [read(x)])[0])

    for requires_grad in (False, True):
        traced, result = sj.trace(fn, [sj.tensor([1.0, 2.0, 3.0], requires_grad=requires_grad)])
        assert ([node.primitive for node in traced.graph.nodes] == [call]) != requires_grad
        assert_close(result, [1, 8, 27])


def test_sizes_are_substituted_within_a_nested_graph():
    graph = calling(cube_and_total(symbol(0)))
    assert graph.symbols == {0}
    assert str(with_sizes(graph, [3])) == str(calling(cube_and_total()))


def test_a_nested_graph_is_listed_below_its_node():
    assert str(calling(cube_and_total())).splitlines()[1:5] == [
        "%1: float64[3], %2: float64[] = call(%0)",
        "    body:",
        "      inputs: %3: float64[3]",
        "      %4: float64[3] = broadcast(%3, shape=(3,))",
    ]


def test_lint_looks_inside_a_nested_graph():
    body = cube_and_total()
    with pytest.raises(LintError, match=r"in the body of node 0 \(call\), node 0 \(mul\) uses a value before"):
        lint(calling(Graph(body.inputs, body.nodes[1:], body.outputs)))


@all_modes
def test_a_primitive_with_two_results_needs_only_its_record(jit, scratch_registry):
    def rule(ap, g, out, _x):
        by_sine, by_cosine = (filled(ap, 0, _x) if each is None else each for each in g)
        return ap(sub, ap(mul, by_sine, out[1]), ap(mul, by_cosine, out[0]))

    sincos = Primitive(
        "sincos",
        Family.ELEMENTWISE,
        lambda x: (x.type, x.type),
        lambda x: (np.sin(x), np.cos(x)),
        Rules(rule),
        has_several_results=True,
        lowering=lambda ap, x: (ap(sin, x), ap(cos, x)),
    )
    a, x = normal(2, 3), leaf(normal(2, 3))
    sine, cosine = jit(sj.func.vmap(lambda x: applied(sincos, x)))(x)
    assert_close(np.stack(elementwise_derivatives(sine, x, 3)), [np.cos(a), -np.sin(a), -np.cos(a)])
    assert_close(np.stack(elementwise_derivatives(sine + cosine, x, 1)), [np.cos(a) - np.sin(a)])


@backends
@pytest.mark.parametrize("has_several_results", [False, True])
def test_running_in_python_is_separate_from_having_several_results(backend, has_several_results, scratch_registry):
    def pick(pair):
        return pair if has_several_results else pair[0]

    fresnel = Primitive(
        "fresnel",
        Family.ELEMENTWISE,
        lambda x: pick((x.type, x.type)),
        lambda x: pick(scipy.special.fresnel(x)),
        None,
        has_several_results=has_several_results,
        runs_in_python=True,
    )
    f = on_hits(lambda x: wrap(fresnel.results(record(fresnel, read(x * 2)))[-1]) + 1, backend)
    assert_close(f(normal(5)), scipy.special.fresnel(2 * normal(5))[has_several_results] + 1)
    assert "fresnel" in operations(f.compiled.graph_for(normal(5)))


def test_a_formula_computes_a_shared_term_once_and_saves_only_what_it_uses():
    def formula(g, out, x):
        shifted = 2 + sin(x)
        return g / shifted / (1 - shifted)

    rules, builder = Rules(formula), GraphBuilder()
    assert rules.reads((True,), {}) == (False, (True,))
    g, x = builder.input(Type(FLOAT64, ())), builder.input(Type(FLOAT64, ()))
    assert str(builder.finish(rules.pull_back(builder, [g], [None], [x], [True], {}))).splitlines()[1:-1] == [
        "%2: float64[] = sin(%1)",
        "%3: float64[] = add(%2, 2.0)",
        "%4: float64[] = div(%0, %3)",
        "%5: float64[] = sub(1.0, %3)",
        "%6: float64[] = div(%4, %5)",
    ]


def test_a_formula_cannot_branch():
    with pytest.raises(TypeError, match="use where"):
        Rules(lambda g, _out, x: g if x > 0 else add(g, g)).reads((True,), {})


def test_eigh_and_slogdet_give_their_results_unpacked():
    traced, _ = sj.trace(lambda a: (*np.linalg.eigh(a), np.linalg.slogdet(a)[1]), [leaf(np.diag([1.0, 2.0]))])
    shapes = {node.primitive.name: [x.shape for x in node.outputs] for node in traced.graph.nodes}
    assert shapes == {"eigh": [(2,), (2, 2)], "slogdet": [(), ()], "stop_gradient": [()]}
