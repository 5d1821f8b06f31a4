"""What `sj.trace` records, and how its listing shows it."""

import numpy as np
import pytest
from harness import assert_close, derivatives, field, leaf, normal, operations, stages
from scipy.special import expit

import stagejit as sj


def test_listing_has_four_typed_nodes():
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


def test_matrix_product_is_one_node():
    trace, result = sj.trace(lambda a, b: a @ b, (normal(2, 3), normal(3, 4)))
    assert operations(trace) == ["matmul"]
    assert_close(result, normal(2, 3) @ normal(3, 4))


def test_listing_shows_every_stage():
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


def test_constants_are_snapshots():
    constant = np.array([1.0, 2.0])
    trace, _ = sj.trace(lambda x: x * constant, (np.ones(2),))
    constant[:] = 9
    assert_close(trace(np.full(2, 3.0)), [3, 6])


def test_a_called_trace_differentiates_to_its_nderivs():
    trace, _ = sj.trace(lambda x: x**4, (leaf(1.0),), nderivs=2)
    x = leaf(2.0)
    assert derivatives(trace(x), x, 2) == [32, 48]
    with pytest.raises(RuntimeError, match="nderivs=3"):
        derivatives(trace(x), x, 3)


def test_parameters_are_inputs():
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


def scoped(x):
    with sj.scope("outer"):
        y = np.exp(x)
        with sj.scope("inner"):
            y = np.sin(y)
    return -y


def test_scopes_nest_and_reach_later_stages():
    for listing in (sj.trace(scoped, (leaf([1.0]),), nderivs=1)[0], sj.compile(scoped).graph_for(leaf([1.0]))):
        forward, backward = (
            {line.split(" = ")[1].split("(")[0]: line.partition("# ")[2] for line in text.splitlines() if " = " in line}
            for text in stages(listing)
        )
        assert forward == {"exp": "outer", "sin": "outer/inner", "neg": ""}
        assert backward["cos"] == "outer/inner"


def test_nodes_know_their_source_line():
    first = scoped.__code__.co_firstlineno
    nodes = sj.trace(scoped, (leaf([1.0]),))[0].graph.nodes
    assert [node.origin.line for node in nodes] == [f"{__file__}:{first + offset}" for offset in (2, 4, 5)]
