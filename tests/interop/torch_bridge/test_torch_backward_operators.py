"""The operators that backward passes and optimisers run, each recorded from PyTorch's engine and then compiled."""

import pytest
import torch
from bridge_harness import assert_matches, leaf, native, tower, weights
from operator_cases import NAMES, cases
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FORWARD = """
    x.tanh(); x.sigmoid(); x.relu(); F.leaky_relu(x); F.hardtanh(x); F.hardswish(x); F.hardshrink(x); F.softshrink(x)
    F.elu(x, 2); F.selu(x.clone(), True); F.softplus(x, 2, 1); F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x)
    F.mish(x); F.logsigmoid(x); F.glu(x); F.prelu(x + 0.1, b); x.softmax(1); x.log_softmax(-1)
    x[:, 1:, ::2]; x[:, -1]; x.diagonal(1, 2, 3); F.mse_loss(x, x.detach().sin()); F.huber_loss(x, x.detach() / 3)
    F.smooth_l1_loss(x, x.detach() / 3, reduction="none"); F.embedding(ROWS, x[0, 0], padding_idx=2)
    F.nll_loss(x[0, :, 0], INDEX, x[0, 0, 1].detach().exp(), ignore_index=0); F.nll_loss(x[:1, :, :3], ROWS[None])
    F.conv2d(x, w, b, 2, 1); F.conv_transpose2d(x, w.detach(), None, 2); F.max_pool2d(x, 3, 1); F.avg_pool2d(x, 2)
    F.adaptive_avg_pool2d(x, (2, 3)); F.interpolate(x, scale_factor=2); F.pad(x, (1, 2, 1, 0), "reflect")
    F.interpolate(x, (7, 3), mode="bilinear"); x.unfold(2, 3, 2); F.binary_cross_entropy(x.sigmoid(), x.detach() * 0)
    F.layer_norm(x, (4,), b, b.sin()); F.layer_norm(x, (4,)); F.group_norm(x, 2, b, b.sin())
    F.batch_norm(x, None, None, b, b.sin(), True); F.batch_norm(x, b.detach(), b.detach().exp(), b)
    F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)
"""
# PyTorch can't differentiate these.
VALUES_ONLY = ("silu", "mish", "native_group_norm", "_scaled_dot_product")


class BackwardCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "_backward" in op.__name__:
            self.calls.append((op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def own_leaf(x):
    return x.detach().clone().requires_grad_(x.requires_grad)


def with_gradients(results, inputs):
    ends = [y for y in tree_leaves(results) if y is not None and y.requires_grad]
    inputs, cotangents = [x for x in inputs if x.requires_grad], [weights(y, 1) for y in ends]
    return results, ends and torch.autograd.grad(ends, inputs, cotangents, retain_graph=True, allow_unused=True)


def test_backward_operators_agree_with_eager():
    x = (leaf(2, 4, 5, 4).detach() * 4).round().div(2).requires_grad_()  # many are at a kink
    operands, calls = {"x": x, "w": leaf(4, 4, 3, 3), "b": leaf(4)}, []
    for expression in cases(FORWARD):
        y = eval(expression, NAMES | operands)
        with BackwardCalls() as mode:
            torch.autograd.grad(y, list(operands.values()), weights(y, 0), allow_unused=True)
        op, args, kwargs = mode.calls[0]
        cotangent = args[0].detach().requires_grad_()
        copy = torch.detach if op.__name__.startswith(VALUES_ONLY) else own_leaf
        calls.append((op, tree_map_only(torch.Tensor, copy, (cotangent, *args[1:])), kwargs))

    def everything(calls):
        return [op(*args, **kwargs) for op, args, kwargs in calls]

    with native():
        results = torch.compile(everything, backend="stagejit", fullgraph=True, options={"backend": "numpy"})(calls)
        for (op, args, kwargs), result in zip(calls, results):
            inputs = [x for x in args if isinstance(x, torch.Tensor)]
            levels = with_gradients(result, inputs), with_gradients(op(*args, **kwargs), inputs)
            for got, wanted in zip(*map(tree_leaves, levels), strict=True):
                if got is None or wanted is None:
                    assert all(x is None or not x.any() for x in (got, wanted)), op
                else:
                    assert_matches(got.detach(), wanted.detach(), str(op))


@pytest.mark.parametrize("in_place", [False, True])
def test_foreach_operators_agree_with_eager(in_place):
    steps = [
        ("add", lambda ys: (ys,), {"alpha": 2}),
        ("mul", lambda ys: ([0.5, 0.25],), {}),
        ("mul", lambda ys: (ys[0].detach().sum(),), {}),
        ("lerp", lambda ys: (ys, 0.1), {}),
        ("addcmul", lambda ys: (ys, ys, 0.3), {}),
        ("addcdiv", lambda ys: (ys, ys, [1.0, 2.0]), {}),
        ("maximum", lambda ys: (ys,), {}),
        ("clamp_min", lambda ys: (0.1,), {}),
        ("sqrt", lambda ys: (), {}),
        ("div", lambda ys: (3,), {}),
    ]
    steps = [(getattr(torch, f"_foreach_{name}{'_' * in_place}"), *rest) for name, *rest in steps]

    def update(xs, ys):
        xs = [x + 1 for x in xs]
        for function, arguments, options in steps:
            result = function(xs, *arguments(ys), **options)
            xs = xs if in_place else result
        return torch.stack(torch._foreach_norm(xs)) + xs[1]

    xs, ys = ([leaf(3, 2).requires_grad_(not in_place), leaf(2).requires_grad_(not in_place)] for _ in range(2))
    with native():
        actual = torch.compile(update, backend="stagejit", fullgraph=True, options={"backend": "numpy"})(xs, ys)
        for got, wanted in zip(*(tree_leaves(tower(y, xs + ys, 1)) for y in (actual, update(xs, ys))), strict=True):
            assert_matches(got, wanted)
