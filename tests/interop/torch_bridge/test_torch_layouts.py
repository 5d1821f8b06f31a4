"""Results have eager code's strides and aliases, which decide what a later write reaches."""

import pytest
import torch
from bridge_harness import agree, leaf, native
from operator_cases import GROUPS, NAMES, cases
from torch.utils._pytree import tree_leaves

from stagejit.interop.torch.capture import _Recorder
from stagejit.interop.torch.operators import DECOMPOSITIONS

QUICK = {"options": {"backend": "numpy"}}

# With those of the other tests these reach every decomposition, also at sizes where one could be a mere view.
MORE = """
    x.unsqueeze(1).repeat(1, 4, 1); x.repeat(1, 1); x.roll(0, 1); x.roll(4); x.rot90(0); x.rot90(2); x.rot90(3)
    torch.stack([x]); torch.stack([x, y], 2); x.diag_embed(); x.diag_embed(1, 0, 1); x[:, :1].diag_embed(); x.tril(9)
    F.pixel_shuffle(x[None], 1); F.pixel_unshuffle(x[None], 1); F.unfold(x[None], 1); F.glu(x, 1)
    x[None].baddbmm(x[None], y.T[None] @ y[None]); x[None].baddbmm(x[None], y.T[None] @ y[None], beta=0)
    F.soft_margin_loss(x, y.detach(), reduction="none"); x[:, :3].cross(y[:, :3], 0); x.addr(y[:, 0], y[0], beta=0)
"""


def reversed_axes(x):
    axes = tuple(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def layout_of(results, operands):
    """The strides of the long axes of each result, and the operands and results that share its memory."""
    results = tree_leaves(results)
    storages = [x.untyped_storage()._cdata for x in [*operands.values(), *results]]
    strides = [[step for size, step in zip(x.shape, x.stride()) if size > 1 and x.numel()] for x in results]
    return strides, [storages.index(x) for x in storages]


def runs(expression, operands):
    """`view` refuses some layouts."""
    try:
        eval(expression, NAMES | operands)
    except RuntimeError:
        return False
    return True


def as_matrices(operands):
    return {name: x.view(4, -1) for name, x in operands.items()}


LAYOUTS = {
    "unary": (GROUPS["unary-float64"][0], lambda: as_matrices(GROUPS["unary-float64"][1]()), reversed_axes),
    "binary": (GROUPS["binary"][0], lambda: as_matrices(GROUPS["binary"][1]()), reversed_axes),
    "reductions": (*GROUPS["reductions"], reversed_axes),
    "movements": (GROUPS["movements"][0] + MORE.lstrip("\n"), GROUPS["movements"][1], torch.clone),
    "transposed movements": (GROUPS["movements"][0] + MORE.lstrip("\n"), GROUPS["movements"][1], reversed_axes),
    "images": (*GROUPS["images"], channels_last),
}


@pytest.mark.parametrize("group", LAYOUTS)
def test_every_operator_has_eager_codes_strides_and_aliases(group, monkeypatch):
    text, make, arrange = LAYOUTS[group]
    given = {name: arrange(x.detach()) for name, x in make().items()}
    expressions = [case for case in cases(text) if runs(case, given)]
    decomposed, as_own_tensor = set(), _Recorder._as_own_tensor
    monkeypatch.setattr(_Recorder, "_as_own_tensor", lambda *args: decomposed.add(args[2]) or as_own_tensor(*args))
    source = f"lambda {', '.join(given)}: [{', '.join(f'({case})' for case in expressions)}]"
    everything = eval(source, dict(NAMES, __name__=__name__))
    left = ["adaptive_avg_pool2d"] if group == "images" else []  # to one pixel, where it ends in `as_strided_`
    with native(*left):
        results = torch.compile(everything, backend="stagejit", fullgraph=True, **QUICK)(**given)
    expected = {case: layout_of(result, given) for case, result in zip(expressions, everything(**given))}
    assert {case: layout_of(result, given) for case, result in zip(expressions, results)} == expected
    assert group != "movements" or decomposed == set(DECOMPOSITIONS)


def test_a_write_through_a_reshape_of_a_repeat_reaches_it():
    def fn(x):
        y = x.unsqueeze(1).repeat(1, 4, 1)
        y.reshape(-1)[0] = 100
        return (y * y).sum()

    x = torch.arange(1.0, 7, dtype=torch.float64).view(2, 3).requires_grad_()
    with native():
        assert torch.compile(fn, backend="stagejit", **QUICK)(x) == 10363
    agree(fn, x, **QUICK)


def test_a_write_through_a_reshape_of_a_product_reaches_it():
    def fn(x, a, b):
        y = x.transpose(1, 2).baddbmm(a, b)
        y.reshape(-1)[0] = 100
        return (y * y).sum()

    agree(fn, leaf(2, 3, 3), leaf(2, 3, 3), leaf(2, 3, 3), **QUICK)


@torch.library.custom_op("stagejit_tests::mispredicted", mutates_args=())
def mispredicted(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() + 1


mispredicted.register_fake(torch.empty_like)


def test_a_layout_that_dynamo_mispredicts_is_noticed():
    def fn(x):
        y = mispredicted(x.sin()).cos()
        y.reshape(-1)[0] = 100
        return y

    agree(fn, leaf(3, 2).detach().T, left=["mispredicted", "other strides than Dynamo predicted"], **QUICK)
