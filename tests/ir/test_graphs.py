"""Scopes, source lines, graphs built by hand, and what a new shape costs."""

import numpy as np
import pytest
from harness import assert_close, compiled_modes, leaf, normal, stages

import stagejit as sj
from stagejit.backends import build
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.lint import lint
from stagejit.ir.types import FLOAT64, Type
from stagejit.ops.arithmetic import add, integer_power, mul
from stagejit.ops.shaping import sum_


def scoped(x):
    with sj.scope("outer"):
        y = np.exp(x)
        with sj.scope("inner"):
            y = np.sin(y)
    return -y


def test_row_6_scopes_nest_and_reach_later_stages():
    for listing in (sj.trace(scoped, (leaf([1.0]),), nderivs=1)[0], sj.compile(scoped).graph_for(leaf([1.0]))):
        forward, backward = (
            {line.split(" = ")[1].split("(")[0]: line.partition("# ")[2] for line in text.splitlines() if " = " in line}
            for text in stages(listing)
        )
        assert forward == {"exp": "outer", "sin": "outer/inner", "neg": ""}
        assert backward["cos"] == "outer/inner"


def test_row_6_nodes_know_their_source_line():
    first = scoped.__code__.co_firstlineno
    nodes = sj.trace(scoped, (leaf([1.0]),))[0].graph.nodes
    assert [node.origin.line for node in nodes] == [f"{__file__}:{first + offset}" for offset in (2, 4, 5)]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_row_7_a_graph_is_built_copied_linted_and_run(backend):
    builder = GraphBuilder()
    cubes = builder(integer_power, builder.input(Type(FLOAT64, (2, 3))), exponent=3)
    graph = builder.finish([builder(sum_, builder(add, builder(mul, cubes, np.arange(3.0)), 0.5), axes=(1,))])
    other = GraphBuilder()
    renamed = {value: other.input(value.type) for value in graph.inputs}
    for node in graph.nodes:
        other.copy(node, renamed)
    duplicate = other.finish([renamed[value] for value in graph.outputs])
    lint(duplicate)
    assert str(duplicate) == str(graph)
    (result,) = build(backend, duplicate, 1, True).run(np.arange(6.0).reshape(2, 3))
    assert result.tolist() == [1 + 16 + 1.5, 64 + 250 + 1.5]


@compiled_modes
def test_row_8_indexing_replays_and_differentiates(jit):
    f = jit(lambda x, i: x[0] ** 2 + (x[1:3] ** 2).sum() + (x[i] ** 3).sum())
    for index, slopes in [([3, 3], [2, 4, 6, 96]), ([0, -2], [5, 4, 33, 0])]:
        x = leaf([1.0, 2, 3, 4])
        assert sj.grad(f(x, sj.tensor(index)), [x])[0].tolist() == slopes


def test_row_16_a_new_size_compiles_no_kernel():
    f = sj.compile(lambda x, y, z: x * y * z)
    f(*(normal(4, 8, seed=seed) for seed in range(3)))
    before, arrays = sj.counters(), [normal(6, 8, seed=seed) for seed in range(3)]
    assert_close(f(*arrays), arrays[0] * arrays[1] * arrays[2])
    with pytest.raises(ValueError, match="could not be broadcast"):
        f(normal(4, 8), normal(3, 8), normal(4, 8))
    after = sj.counters()
    assert (after.kernels_compiled, after.native_calls) == (before.kernels_compiled, before.native_calls + 1)
    arrays = [normal(4, 8), normal(1, 8), normal(4, 1)]
    assert_close(f(*arrays), arrays[0] * arrays[1] * arrays[2])


def test_row_28_host_data_stays_on_the_host_and_mixes_with_no_other():
    class OnAnotherDevice:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("implicit conversion to a NumPy array is not allowed")

    f = sj.compile(lambda x, y: x + y)
    assert f(sj.tensor([1.0]), np.ones(1)).device == "cpu"
    with pytest.raises(TypeError, match="implicit conversion"):
        f(sj.tensor([1.0]), OnAnotherDevice())
