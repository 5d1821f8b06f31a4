"""Operators stay compiled, and right, when their sizes change."""

import pytest
import torch
import torch.nn.functional as F
from bridge_harness import agree, compiled, leaf

QUICK = {"options": {"backend": "numpy"}}


def indices(count):
    return torch.arange(count) % 3


def shifted_diagonal(x):
    y = x.sin()
    y.diagonal().add_(x[0])
    return y * y


# Each has a function, and its arguments for a size.
CASES = {
    "index_put": (
        lambda x, at, values: x.index_put((at,), values.sin(), accumulate=True),
        lambda n: (leaf(n, 2), indices(n + 3), leaf(n + 3, 2)),
    ),
    "index_add": (lambda x, at, y: x.index_add(0, at, y.sin()), lambda n: (leaf(n), indices(n + 3), leaf(n + 3))),
    "reshape by another's size": (lambda a, b: a.reshape(b.shape[0], -1).sin(), lambda n: (leaf(n, 2, 3), leaf(n))),
    "reshape of a multiple": (lambda a, b: a.reshape(b.shape[0], -1).sin(), lambda n: (leaf(3 * n), leaf(n))),
    "reshape of rows": (lambda a, b: a.reshape(b.shape[0], -1).sin(), lambda n: (leaf(2 * n, 3), leaf(n))),
    "flat coordinates": (lambda x: x.view(-1, 3).sin().sum(1), lambda n: (leaf(3 * n),)),
    "trace": (lambda x: (x @ x).trace(), lambda n: (leaf(n, n),)),
    "diagonal": (lambda x: x.diagonal(1).sin(), lambda n: (leaf(n, 12 - n),)),
    "a write to a diagonal": (shifted_diagonal, lambda n: (leaf(n, n),)),
    "cumprod across": (lambda x: x.cumprod(1), lambda n: (leaf(n, 3),)),
    "cumprod along": (lambda x: x.cumprod(0), lambda n: (leaf(n, 3),)),
    "unsafe_split": (lambda x: [y.sin() for y in x.unsafe_split(2, 1)], lambda n: (leaf(n, 4),)),
    "strided convolution": (
        lambda x, w: F.conv2d(x, w, stride=2).sin(),
        lambda n: (leaf(1, 12 - n, 9), leaf(2, 1, 2, 2)),
    ),
    "group norm": (lambda x: F.group_norm(x, 2), lambda n: (leaf(n, 4, n + 1),)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_compiled_at_each_size(name):
    fn, arguments = CASES[name]
    candidate = compiled(fn, **QUICK)
    for size in (4, 5, 7):
        agree(fn, *arguments(size), candidate=candidate)


@pytest.mark.parametrize("name", ["index_put", "reshape of a multiple", "flat coordinates", "a write to a diagonal"])
def test_one_graph_of_native_code_serves_every_later_size(name):
    fn, arguments = CASES[name]
    candidate = compiled(fn)
    for size in (4, 5):
        candidate(*arguments(size))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(fn, *arguments(7), candidate=candidate)


@pytest.mark.parametrize("rank", [2, 3])
def test_average_pooling_of_shrinking_images(rank):
    def fn(x):
        return getattr(F, f"avg_pool{rank}d")(x.sin(), 3, 1)

    candidate = compiled(fn)
    for size in (8, 6, 3):
        agree(fn, leaf(1, 2, *[size] * rank), candidate=candidate, order=1)


def test_fixing_a_size_stops_before_dynamos_limit_of_graphs(caplog):
    candidate = compiled(lambda x: x.sin().cumprod(0), **QUICK)
    for size in range(2, 7):
        candidate(leaf(size))
    assert "cumprod runs in PyTorch" in caplog.text
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(lambda x: x.sin().cumprod(0), leaf(9), candidate=candidate)


def test_a_size_that_is_marked_as_dynamic_is_never_fixed():
    x = leaf(5)
    torch._dynamo.mark_dynamic(x, 0)
    agree(lambda x: x.sin().cumprod(0), x, left=["cumprod"], **QUICK)
