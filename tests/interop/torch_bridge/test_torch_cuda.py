"""The bridge on CUDA tensors, against PyTorch's eager results on the same device. It needs a GPU and CuPy."""

import gc
import logging

import pytest
import torch
from bridge_harness import agree, assert_matches, compiled, leaf, native, tower
from torch import nn
from torch.nn import functional

import stagejit as sj
from stagejit.errors import DeviceError

if not torch.cuda.is_available():
    pytest.skip("PyTorch finds no GPU", allow_module_level=True)
cupy = pytest.importorskip("cupy")

DEVICE = "cuda"
LONG_WAIT = 200_000_000  # clock cycles, about a tenth of a second


def on_gpu(*shape, dtype=torch.float64):
    return leaf(*shape, dtype=dtype, device=DEVICE)


def network(dtype=torch.float64):
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 2)).to(DEVICE, dtype)


def assert_towers_match(actual, expected):
    for order, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        for position, pair in enumerate(zip(got, wanted, strict=True)):
            assert_matches(*pair, f"order {order}, item {position}")


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_network_matches_eager_code(dtype, order):
    agree(network(dtype), on_gpu(32, 3, dtype=dtype), order=order)


FUNCTIONS = {
    "scalar result": lambda x, y: (x * y).sin().sum(),
    "views": lambda x, y: (x.T[1:, ::2] * y.T[:-1, 1::2]).exp().T,
    "several results": lambda x, y: (x.tanh() * y, x > y, x.argmax(1), x.detach() + 1),
    "empty result": lambda x, y: (x[:0] * y[:0], x.cos() * y),
    "new tensors": lambda x, y: x * torch.arange(6, device=x.device) + y**2 * torch.ones_like(x),
    "literals": lambda x, y: x.sin() * y * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device),
    "where": lambda x, y: torch.where(x > 0, x * y, 0.5).square(),
    "indexing": lambda x, y: x[[0, 2, 2]].sin() * y[1:],
    "softmax": lambda x, y: functional.softmax(x * y, 1),
    "layer norm": lambda x, y: functional.layer_norm(x, (6,), y[0], y[1]),
    "scan": lambda x, y: (x * y).cumsum(1).sin(),
    "write in place": lambda x, y: (x * y).add_(1).sin(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_match_eager_code(name):
    agree(FUNCTIONS[name], on_gpu(4, 6), on_gpu(4, 6))


def test_strided_and_offset_inputs_are_read_where_they_lie():
    agree(lambda x, y: (x * y).sin(), on_gpu(7, 9)[2:6, 1::3], on_gpu(3, 4).T)


def test_a_stage_without_tensor_inputs_answers_on_the_device():
    agree(lambda: torch.arange(5, device=DEVICE) * 2.0)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_scalar_on_the_cpu_meets_a_tensor_on_the_device(requires_grad):
    agree(lambda x, scale: (x * scale).sin(), on_gpu(5), leaf().requires_grad_(requires_grad))


def test_each_device_compiles_its_own_part():
    def fn(x, y):
        return ((x * x).sin().to(DEVICE) * y).cos().cpu().exp()

    agree(fn, leaf(4), on_gpu(4), left=["to runs in PyTorch: it moves data", "cpu runs in PyTorch: it moves data"])


def test_changing_sizes_are_compiled():
    model = network()
    candidate = compiled(model, dynamic=True)
    for rows in (8, 5, 33):
        agree(model, on_gpu(rows, 3), candidate=candidate)


def test_batched_cotangents_match_eager_code():
    model, x = network(), on_gpu(2, 3)
    with native():
        actual = torch.autograd.functional.jacobian(compiled(model), x, vectorize=True)
    assert_matches(actual, torch.autograd.functional.jacobian(model, x))


def test_training_on_a_gradient_penalty_matches_eager_code():
    def train(wrap):
        torch.manual_seed(0)
        model, x = network(), on_gpu(64, 3)
        run, optimiser = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimiser.zero_grad()
            (slope,) = torch.autograd.grad((y := run(x)).sum(), x, create_graph=True)
            (slope.square().mean() + y.square().mean()).backward()
            optimiser.step()
        return [list(model.parameters())]

    with native():
        actual = train(compiled)
    assert_towers_match(actual, train(lambda model: model))


def test_stages_wait_for_earlier_work_on_a_side_stream():
    """A stage that ran on any other stream would read its input or a cotangent before they are written."""
    model, values = network(), on_gpu(32, 3).detach()
    candidate = compiled(model)

    def late(x):
        result = torch.zeros_like(x)
        torch.cuda._sleep(LONG_WAIT)
        return result.copy_(x)

    def derivatives(fn):
        x = late(values).requires_grad_()
        y = fn(x)
        (slope,) = torch.autograd.grad(y, x, late(y.detach()), create_graph=True)
        return [[y], [slope], torch.autograd.grad(slope, [x, model[0].weight], late(values))]

    expected = derivatives(model)
    derivatives(candidate)  # compiling would outlast the wait
    torch.cuda.synchronize()
    with native(), torch.cuda.stream(torch.cuda.Stream()):
        actual = derivatives(candidate)
    torch.cuda.synchronize()
    assert_towers_match(actual, expected)
    assert cupy.cuda.get_current_stream().ptr == 0


def test_a_backward_pass_may_start_on_another_stream_than_its_forward():
    model, x, side = network(), on_gpu(32, 3), torch.cuda.Stream()
    inputs, candidate = [x, *model.parameters()], compiled(model)
    expected = tower(model(x), inputs, 2)
    for _ in range(2):
        side.wait_stream(torch.cuda.current_stream())
        with native(), torch.cuda.stream(side):
            torch.cuda._sleep(LONG_WAIT)
            y = candidate(x)
        torch.cuda.current_stream().wait_stream(side)
        assert_towers_match(tower(y, inputs, 2), expected)


def test_a_steady_step_never_waits_for_the_device():
    model, x = network(), on_gpu(32, 3)
    candidate = compiled(model)

    def step():
        (slope,) = torch.autograd.grad(candidate(x).sum(), x, create_graph=True)
        torch.autograd.grad(slope.square().sum(), model[0].weight)

    step()
    step()
    torch.cuda._sleep(5 * LONG_WAIT)
    with native():
        step()
    assert not torch.cuda.current_stream().query(), "the step waited for the device, as a copy to the host would"


def test_memory_is_pytorchs_and_is_freed_without_the_collector():
    model, x = network(), on_gpu(4096, 3)
    candidate, pool = compiled(model), cupy.get_default_memory_pool()
    for _ in range(2):
        tower(candidate(x), [x], 2)
    gc.collect()
    before, pooled = torch.cuda.memory_allocated(), pool.used_bytes()
    gc.disable()
    try:
        with native():
            results = tower(candidate(x), [x], 2)
        assert torch.cuda.memory_allocated() > before and pool.used_bytes() == pooled
        del results
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_without_cupy_the_graph_runs_in_pytorch_and_says_why(monkeypatch, caplog):
    def missing(kind):
        raise DeviceError("CUDA needs CuPy")

    monkeypatch.setattr("stagejit.devices._loaded", missing)
    x, calls = on_gpu(3), sj.counters().native_calls
    with caplog.at_level(logging.WARNING, "stagejit.torch"):
        assert_matches(compiled(lambda x: x.sin() * x)(x), x.sin() * x)
    assert "a whole graph runs in PyTorch: DeviceError: CUDA needs CuPy" in caplog.text
    assert sj.counters().native_calls == calls
