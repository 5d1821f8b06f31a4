"""A batch of cotangents goes through one batched stage, and not through one stage for each row."""

import pytest
import torch
from bridge_harness import assert_matches, compiled, leaf, native
from torch.autograd import grad

import stagejit as sj


def network(x, w):
    hidden = (x @ w).tanh()
    return (hidden[:, [1, 0, 1]] * hidden.sum(1, keepdim=True)).sin() + x.floor()[:, :1]


def by_flag(y, inputs, rows):
    return grad(y, inputs, rows, is_grads_batched=True, create_graph=True)


def by_vmap(y, inputs, rows):
    return torch.vmap(lambda row: grad(y, inputs, row, create_graph=True))(rows)


def by_two_vmaps(y, inputs, rows):
    return [x[0] for x in torch.vmap(lambda some: by_vmap(y, inputs, some))(rows[None])]


@pytest.mark.parametrize("pull_back", [by_flag, by_vmap, by_two_vmaps])
def test_batched_gradients_can_be_differentiated_again(pull_back):
    fast = compiled(network, dynamic=True, options={"backend": "numpy"})
    for count, batch in ((5, 4), (6, 7), (7, 1), (5, 9)):
        x, w, rows = leaf(count, 2), leaf(2, 3), leaf(batch, count, 3)
        found = []
        with native():
            for function in (fast, network):
                by_x, by_w = pull_back(function(x, w), (x, w), rows)
                again = pull_back(by_x.square().sum((1, 2)) + by_w.sum((1, 2)), (x, w, rows), torch.eye(batch).double())
                found.append([by_x, by_w, *again, *grad(sum(y.square().sum() for y in again), (x, w, rows))])
        for got, wanted in zip(*found):
            assert_matches(got, wanted)


def test_a_vectorised_hessian_runs_four_stages_however_many_rows_it_has():
    w, x = leaf(2, 3), leaf(8, 2)
    fast = compiled(lambda x: network(x, w).square().sum())
    torch.autograd.functional.hessian(fast, x, vectorize=True)
    before = sj.counters().native_calls
    actual = torch.autograd.functional.hessian(fast, x, vectorize=True)
    assert sj.counters().native_calls - before == 4  # the forward pass, its gradient, and the transposes of both
    assert_matches(actual, torch.autograd.functional.hessian(lambda x: network(x, w).square().sum(), x))
