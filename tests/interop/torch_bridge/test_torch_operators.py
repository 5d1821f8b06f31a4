"""Each operator against PyTorch's eager code, to second order, in its tails and at its kinks."""

import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from bridge_harness import agree, assert_matches, leaf, native, tower
from operator_cases import GROUPS, NAMES, cases
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagejit.interop.torch.operators import DECOMPOSITIONS, DRAWS, LOWERINGS


def test_the_docs_list_every_operator():
    page = (Path(__file__).parents[3] / "docs" / "torch.md").read_text()
    listed = set(re.findall(r"`(\w+)`", page.partition("## Operators")[2].partition("\n## ")[0].partition("| ---")[2]))
    names = {op.__name__.partition(".")[0] for op in [*LOWERINGS, *DECOMPOSITIONS, *DRAWS]}
    names = {name.removeprefix("_foreach_").removesuffix("_") for name in names}
    derived = {name for name in names if name.endswith(("_copy", "_backward")) and name.rpartition("_")[0] in names}
    assert listed - derived == names - derived


def problems(expression, outputs, operands):
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel has no second derivative
        expected = tower(eval(expression, NAMES | operands), operands.values(), 2)
    actual = tower(outputs, operands.values(), 2)
    if len(actual) < len(expected):
        yield f"{expression}: no order {len(actual)}"
    for order, (gots, wanteds) in enumerate(zip(actual, expected)):
        for got, wanted in zip(gots, wanteds):
            if order and wanted is None:
                got, wanted = (None, None) if got is None else (got.detach(), torch.zeros_like(got))
            elif order and got is not None:  # where PyTorch's formula overflows or divides by zero, ours need not
                got, wanted = torch.where(wanted.isfinite(), got, wanted).detach(), wanted.detach()
            try:
                assert_matches(got, wanted, f"{expression}, order {order}")
            except AssertionError as error:
                yield " ".join(str(error).split())


@pytest.mark.parametrize("group", GROUPS)
def test_operators_agree_with_eager(group):
    text, make = GROUPS[group]
    given, expressions = make(), cases(text)
    operands = [{name: x.detach().clone().requires_grad_() for name, x in given.items()} for _ in expressions]
    calls = [f"(lambda {', '.join(given)}: ({case}))(**each[{at}])" for at, case in enumerate(expressions)]
    everything = eval(f"lambda each: [{', '.join(calls)}]", dict(NAMES, __name__=__name__))
    with native():
        results = torch.compile(everything, backend="stagejit", fullgraph=True, options={"backend": "numpy"})(operands)
        found = [line for each in zip(expressions, results, operands) for line in problems(*each)]
        assert not found, "\n".join(found)


ORIGIN = torch.zeros(1, 2, dtype=torch.float64)
LENGTHS = {
    "norm": lambda x: (x - ORIGIN).norm(),
    "cdist": lambda x: torch.cdist(x, ORIGIN).sum(),
    "matrix_norm": lambda x: torch.linalg.matrix_norm(x),
    "hypot": lambda x: x[0, 0].hypot(x[0, 1]),
    "cubic norm": lambda x: x.norm(3),
    "std": lambda x: x.std(),
    "std_mean": lambda x: torch.std_mean(x, 1)[0].sum(),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_of_zero_does_not_hide_the_curvature_of_its_square(name):
    """Along an axis each is a multiple of |t|, so the kernel's curvature is -2 times that multiple squared."""
    length, unit = LENGTHS[name], torch.tensor([[1.0, 0]]).double()
    kernel = torch.compile(lambda x: (-(length(x) ** 2)).exp(), backend="stagejit", options={"backend": "numpy"})
    with native():
        (slope,) = torch.autograd.grad(kernel(x := ORIGIN.clone().requires_grad_()), x, create_graph=True)
        curvature = torch.autograd.grad(slope, x, unit)[0][0, 0]
    assert not slope.any()
    assert curvature.isnan() or torch.isclose(curvature, -2 * length(unit) ** 2)


def test_the_distances_of_points_from_themselves_leave_the_curvature_finite():
    x = leaf(3, 2)
    expected = tower((-(x[:, None] - x).square().sum(-1)).exp(), [x], 2)
    with native():
        actual = tower(torch.compile(lambda x: (-(torch.cdist(x, x) ** 2)).exp(), backend="stagejit")(x), [x], 2)
    assert_matches(actual[2][0], expected[2][0])


def test_a_power_keeps_its_curvature_where_the_exponent_is_zero():
    """(1 + x) ** x is 1 + x² + ..., and PyTorch's own guard at a zero exponent loses half of that."""
    with native():
        power = torch.compile(lambda x: (1 + x) ** x, backend="stagejit", options={"backend": "numpy"})
        assert torch.autograd.functional.hessian(power, torch.zeros((), dtype=torch.float64)) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_scattered_maximum_is_exact_at_any_magnitude(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny / 64, limits.tiny, 1e-20, 0.3, 1, 7e20, limits.max, math.inf], dtype=dtype)
    values = torch.cat([sizes, -sizes, -sizes.nextafter(sizes / 2), sizes[:1] / 0])
    pairs = torch.cartesian_prod(values, values)

    def greatest(pairs):
        index = torch.zeros(pairs.shape, dtype=torch.long)
        return pairs[:, :1].scatter_reduce(1, index, pairs, "amax", include_self=False)

    with native():
        actual = torch.compile(greatest, backend="stagejit")(pairs)
    torch.testing.assert_close(actual[:, 0], pairs.amax(1), rtol=0, atol=0, equal_nan=True)


def test_binary_cross_entropy_keeps_its_limits_and_its_error():
    loss = torch.compile(lambda p, t: F.binary_cross_entropy(p, t, reduction="none"), backend="stagejit")
    p, target = torch.tensor([0, 0, 1e-20, 1, 1.0]).requires_grad_(), torch.tensor([0, 1, 1, 0, 1.0])
    with native():
        actual = tower(loss(p, target), [p], 1)
    torch.testing.assert_close(actual, tower(F.binary_cross_entropy(p, target, reduction="none"), [p], 1))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        loss((p.detach() + 0.5).requires_grad_(), target)


def test_only_a_large_convolution_is_left_to_pytorch():
    def critic(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).tanh(), second, padding=1).tanh()

    # The layers' patches have 9 and 72 elements, and there are 4096 of each.
    agree(critic, leaf(4, 1, 32, 32), leaf(8, 1, 3, 3), leaf(2, 8, 3, 3), left=["faster"], options={"backend": "numpy"})
