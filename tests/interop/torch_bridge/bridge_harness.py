"""Compares `torch.compile(backend="stagejit")` with PyTorch's eager code."""

import logging
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

import stagejit as sj


def compiled(fn, **options):
    return torch.compile(fn, backend="stagejit", **options)


def leaf(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


class _Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


@contextmanager
def native(*left):
    """The block must run compiled stages, and log one line for each of the names `left`, and no other."""
    handler, logger, before = _Lines(), logging.getLogger("stagejit.torch"), sj.counters().native_calls
    logger.addHandler(handler)
    try:
        yield handler.lines
    finally:
        logger.removeHandler(handler)
    assert len(handler.lines) == len(left), "\n".join(handler.lines)
    assert all(name in line for name, line in zip(left, handler.lines)), handler.lines
    assert sj.counters().native_calls > before


def weights(like, seed):
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(like.shape, generator=generator) + 0.5).to(like.device, like.dtype)


def tower(outputs, inputs, order):
    """The outputs, and each order's gradients under random cotangents that require grad. None stays None."""
    levels, variables = [tree_leaves(outputs)], [x for x in inputs if x.requires_grad]
    for level in range(order):
        ends = {at: x for at, x in enumerate(levels[-1]) if isinstance(x, torch.Tensor) and x.requires_grad}
        if not ends:
            break
        cotangents = [weights(x, 100 * level + at).requires_grad_(level == 0) for at, x in ends.items()]
        options = {"create_graph": level + 1 < order, "allow_unused": True}
        levels.append(torch.autograd.grad(list(ends.values()), variables, cotangents, **options))
        variables = variables + cotangents * (level == 0)
    return levels


def assert_matches(actual, expected, where=""):
    if not isinstance(expected, torch.Tensor):
        assert not isinstance(actual, torch.Tensor) and actual == expected, f"{where}: {actual}, not {expected}"
        return
    assert actual is not None, f"{where}: absent"
    assert actual.requires_grad == expected.requires_grad, f"{where}: requires_grad"
    rtol, atol = (1e-9, 1e-11) if expected.dtype == torch.float64 else (1e-4, 2e-5)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{where}: {m}")


def agree(fn, *args, order=2, left=(), candidate=None, **options):
    """Checks values, strides and gradients, by the tensors among `args` and by a module's parameters."""
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)] + parameters
    torch.manual_seed(1)
    expected = tower(fn(*args), inputs, order)
    with native(*left):
        torch.manual_seed(1)
        actual = tower((compiled(fn, **options) if candidate is None else candidate)(*args), inputs, order)
    assert len(actual) == len(expected)
    for level, pairs in enumerate(map(zip, actual, expected)):
        for position, (got, wanted) in enumerate(pairs):
            assert_matches(got, wanted, f"order {level}, item {position}")
    for got, wanted in zip(actual[0], expected[0]):
        if isinstance(wanted, torch.Tensor):
            assert all(n < 2 or a == b for n, a, b in zip(got.shape, got.stride(), wanted.stride()))
