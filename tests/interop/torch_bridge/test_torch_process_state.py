"""Using the back end leaves PyTorch as it was for everyone else."""

import json
from pathlib import Path

import pytest
import torch
import torch_process
from bridge_harness import assert_matches, compiled, leaf, tower

SCALE = torch.tensor([2.0, 3.0], dtype=torch.float64)


def in_a_fresh_process(scenario):
    return json.loads(torch_process.output_of(Path(__file__).with_name("process_state.py"), scenario))


@pytest.mark.parametrize("scenario", ["first_named_by_module_compile", "first_named_by_an_interrupted_call"])
def test_repairing_the_first_call_of_module_compile_leaves_only_the_wrapper(scenario):
    assert in_a_fresh_process(scenario) == ["Module.compile"]


def test_only_the_wrapper_of_module_compile_lasts_and_other_back_ends_get_the_same_graphs():
    found = in_a_fresh_process("full_use")
    assert found["changed by verify"] == []
    assert found["changed by use"] == found["changed after reset"] == ["Module.compile"]
    assert any("autograd_function_apply" in graph for graph in found["graphs before"])
    assert found["graphs after use"] == found["graphs after reset"] == found["graphs before"]


class ScaledSine(torch.autograd.Function):
    """It reads a global tensor, so Dynamo can't keep it whole, and its caller runs eagerly."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return SCALE * x.sin()

    @staticmethod
    def backward(ctx, g):
        return SCALE * g * ctx.saved_tensors[0].cos()


def with_cells_and_handlers(counter):
    def fn(x, *rest, power=2, **others):
        counter.add_(1)
        shift = x.cos()
        try:
            y = sum(ScaledSine.apply(x + shift * step) for step in range(2))
            return y**power * others["missing"]
        except KeyError:
            return y**power * len(rest)

    return fn


def with_breaks(counter):
    def fn(x, *rest):
        y = x.cos()
        with torch.enable_grad():
            torch._dynamo.graph_break()
            counter.add_(1)
            y = ScaledSine.apply(y)
            torch._dynamo.graph_break()
        return y.exp()

    return fn


def with_neither(counter):
    return lambda x, *rest: ScaledSine.apply(x).exp() * counter.add_(1).sign()


@pytest.mark.parametrize(
    ("make", "fullgraph"), [(with_cells_and_handlers, False), (with_breaks, False), (with_neither, True)]
)
def test_a_frame_that_runs_eagerly_is_traced_once_and_has_its_effects_once(make, fullgraph, caplog):
    counter, x = torch.zeros(()), leaf(2)
    fast, expected = compiled(make(counter), fullgraph=fullgraph), tower(make(torch.zeros(()))(x, 1, 2), [x], 3)
    for calls in (1, 2):
        for actual, wanted in zip(tower(fast(x, 1, 2), [x], 3), expected, strict=True):
            assert_matches(actual[0], wanted[0])
        assert counter == calls
    assert caplog.text.count("a whole frame") == 1
