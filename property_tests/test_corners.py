"""Programs that generated ones are too small, or too unlikely, to stand for."""

import numpy as np
import pytest

import stagejit as sj
from property_tests.harness import BACKENDS


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_slice_of_a_broadcast_sum_is_empty(backend):
    result = sj.compile(lambda x, y: (x + y)[:0], backend=backend)(np.ones((1, 3, 1)), np.ones((1, 1, 4)))
    assert result.shape == (0, 3, 4)


@pytest.mark.parametrize("shape", [(), (50,)])
def test_a_chain_may_read_hundreds_of_scalars(shape):
    def chain(x, scalars):
        for keep, other in zip(scalars[::2], scalars[1::2]):
            x = np.where(keep, x + other, other)
        return x

    rng = np.random.default_rng(0)
    x, scalars = rng.random(shape), [np.array(rng.random() if index % 2 else True) for index in range(800)]
    np.testing.assert_allclose(sj.compile(chain)(np.asarray(x), scalars).numpy(), chain(x, scalars), rtol=1e-13)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.tanh(x[:0].sum()),
        lambda x, y: np.tanh(x[:0].prod()),
        lambda x, y: np.tanh(x[:, :0] @ y[:0]),
        lambda x, y: np.tanh(np.concatenate([x, y])[3:]),
        lambda x, y: np.tanh(np.concatenate([x, y.detach()])[3:]),
    ],
)
def test_a_gradient_that_is_zero_is_still_a_gradient(function):
    x, y = (sj.tensor(np.ones((3, 3)), requires_grad=True) for _ in range(2))
    (gradient,) = sj.grad(sj.compile(function)(x, y).sum(), [x])
    np.testing.assert_array_equal(gradient.numpy(), np.zeros((3, 3)), strict=True)
