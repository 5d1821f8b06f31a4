"""Forward rules, for every primitive, against the backward rules and against finite differences."""

import itertools

import numpy as np
import pytest
from primitive_cases import cases, operands_of

import stagejit as sj
from stagejit.ir.evaluation import evaluate, evaluate_graph
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.lint import lint
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import cast
from stagejit.ops.rounding import floor
from stagejit.stages.calls import call
from stagejit.stages.tangent import NoForwardRuleError, push_forward, tangent_graph


def has_tangents(primitive, example):
    return primitive.derivative is not None and any(x.dtype.kind == "f" for x in operands_of(example, FLOAT64))


def is_smooth(primitive, example):
    """The example of `resolvent` is not a consistent system, so its value and its derivative are unrelated."""
    return has_tangents(primitive, example) and not primitive.name.endswith("resolvent")


def graph_of(primitive, arrays, attrs):
    builder = GraphBuilder()
    results = builder(primitive, *[builder.input(Type(x.dtype, x.shape)) for x in arrays], **attrs)
    return builder.finish(primitive.results(results))


def subsets(arrays):
    """Every choice of the floating-point operands that have tangents."""
    return filter(any, itertools.product(*[(False, True) if x.dtype.kind == "f" else (False,) for x in arrays]))


def paired(first, second):
    return sum(np.sum(x * y) for x, y in zip(first, second) if x is not None and y is not None)


@cases(has_tangents)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_forward_rule_is_the_transpose_of_the_backward_rule_and_reads_no_more(primitive, example, dtype):
    rng, arrays, attrs = np.random.default_rng(2), operands_of(example, dtype), example.attrs
    outputs = primitive.results(evaluate(primitive, *arrays, **attrs))
    cotangents = [rng.normal(size=x.shape).astype(x.dtype) for x in outputs]
    for needed in subsets(arrays):
        tangents = [rng.normal(size=x.shape).astype(x.dtype) if flag else None for x, flag in zip(arrays, needed)]
        reads_outputs, reads = primitive.derivative.reads(needed, attrs)
        saved = [x if flag else Type(x.dtype, x.shape) for x, flag in zip(arrays, reads)]
        found = push_forward(
            evaluate, primitive, tangents, [x if reads_outputs else None for x in outputs], saved, attrs
        )
        assert all(t is None or (t.dtype, t.shape) == (x.dtype, x.shape) for t, x in zip(found, outputs, strict=True))
        gradients = primitive.derivative.pull_back(evaluate, cotangents, outputs, arrays, needed, attrs)
        tolerance = 1e-4 if dtype is np.float32 else 1e-11
        assert paired(found, cotangents) == pytest.approx(paired(tangents, gradients), rel=tolerance, abs=tolerance)


@cases(is_smooth)
def test_three_orders_of_tangents_agree_with_finite_differences(primitive, example):
    rng, arrays, step = np.random.default_rng(3), operands_of(example, FLOAT64), 1e-6
    # At a matrix with an exact zero, LAPACK may change an eigenvector's sign from one side to the other.
    arrays = [x + rng.uniform(0, 0.01, x.shape) if x.dtype.kind == "f" else x for x in arrays]
    graph = graph_of(primitive, arrays, example.attrs)
    for _ in range(3):
        flags = [x.dtype.kind == "f" for x in arrays]
        directions = [rng.uniform(-1, 1, x.shape) if flag else None for x, flag in zip(arrays, flags)]
        above, below = (
            evaluate_graph(graph, [x if v is None else x + h * v for x, v in zip(arrays, directions)])
            for h in (step, -step)
        )
        graph, has_tangent = tangent_graph(graph, flags)
        lint(graph)
        arrays = [*arrays, *(v for v in directions if v is not None)]
        found = iter(evaluate_graph(graph, arrays)[len(has_tangent) :])
        for high, low, flag in zip(above, below, has_tangent):
            np.testing.assert_allclose(next(found) if flag else 0, (high - low) / (2 * step), rtol=1e-5, atol=1e-6)


@cases(lambda primitive, example: primitive.is_linear or primitive.linear_in)
def test_a_primitive_is_as_linear_as_its_record_says(primitive, example):
    rng, arrays = np.random.default_rng(4), operands_of(example, FLOAT64)
    floats = [at for at, x in enumerate(arrays) if x.dtype.kind == "f"]

    def value(replaced):
        return evaluate(primitive, *(dict(enumerate(arrays)) | replaced).values(), **example.attrs)

    for group in [floats] if primitive.is_linear else [[at] for at in primitive.linear_in]:
        x, y = ({at: rng.normal(size=arrays[at].shape) for at in group} for _ in range(2))
        np.testing.assert_allclose(value({at: 2 * x[at] - 3 * y[at] for at in group}), 2 * value(x) - 3 * value(y))


def test_a_step_function_and_an_integer_result_have_no_tangent():
    x = np.array([0.5, 1.5])
    assert push_forward(evaluate, floor, [x], [None], [x], {}) == [None]
    assert push_forward(evaluate, cast, [x], [None], [x], {"dtype": np.dtype(int)}) == [None]


def tangent_of(fn, x, v):
    graph = sj.trace(fn, [sj.tensor(x, requires_grad=True)])[0].graph
    return evaluate_graph(tangent_graph(graph, [True]).graph, [x, v])[1]


def with_backward(rule, decorate=sj.traceable):
    @decorate
    class Custom(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return rule(g, *ctx.saved_tensors)

    return lambda x: Custom.apply(x)


def test_a_custom_backward_is_transposed():
    x, v = np.array([-1.0, 2.0, 3.0]), np.array([1.0, 10.0, 100.0])
    fn = with_backward(lambda g, x: np.where(x > 0, np.cumsum(g) / x, 0))
    np.testing.assert_allclose(tangent_of(fn, x, v), [5 + 100 / 3, 5 + 100 / 3, 100 / 3])


@pytest.mark.parametrize(
    "rule",
    [lambda g, x: np.clip(g, -1, 1), lambda g, x: g + x, lambda g, x: np.sign(g), lambda g, x: g * g, lambda g, x: x],
)
def test_a_custom_backward_that_is_not_linear_has_no_forward_rule(rule):
    with pytest.raises(NoForwardRuleError, match="Custom isn't linear"):
        tangent_of(with_backward(rule), np.ones(3), np.ones(3))


def test_a_backward_in_python_has_no_forward_rule():
    with pytest.raises(NoForwardRuleError, match="runs in Python"):
        tangent_of(with_backward(lambda g, x: g, decorate=lambda cls: cls), np.ones(3), np.ones(3))


def test_a_call_has_the_tangent_of_its_body():
    x, v = np.array([0.5, 1.5]), np.array([2.0, 3.0])
    body = sj.trace(lambda x: np.sin(x) * x, [sj.tensor(x)])[0].graph
    (found,) = push_forward(evaluate, call, [v], [None], [x], {"body": body})
    np.testing.assert_allclose(found, v * (np.cos(x) * x + np.sin(x)))
