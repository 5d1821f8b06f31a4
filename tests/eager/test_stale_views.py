"""The shortcuts for eager arithmetic see a write that was made to a view's base, or to a base's view."""

import operator

import pytest
from harness import leaf

import stagejit as sj

OPERATORS = pytest.mark.parametrize("apply", [operator.add, operator.sub, operator.mul, operator.truediv])
ORDERS = pytest.mark.parametrize("order", [lambda *pair: pair, lambda *pair: pair[::-1]], ids=["first", "second"])
OTHERS = pytest.mark.parametrize("make_other", [float, sj.tensor])


@OPERATORS
@ORDERS
@OTHERS
def test_an_operand_that_is_a_view_sees_a_write_to_its_base(apply, order, make_other):
    base = sj.tensor([1.0, 1.0])
    view = base[1:]
    base[1] = 8.0
    assert apply(*order(view, make_other(2.0))).tolist() == [apply(*order(8.0, 2.0))]


@ORDERS
def test_a_stale_view_has_the_gradient_of_what_was_written(order):
    x, base = leaf(3.0), sj.tensor([1.0, 1.0])
    view = base[1:]
    base[1] = x**2
    assert sj.grad(operator.mul(*order(view, 2.0)), [x])[0].item() == 12


def test_a_base_sees_a_write_to_its_detached_view():
    base = sj.tensor([1.0, 1.0])
    base.detach()[0] = 8.0
    assert (base * 2.0).tolist() == [16, 2]
