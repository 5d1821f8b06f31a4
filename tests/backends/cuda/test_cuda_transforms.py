"""`sj.func` on tensors that hold CuPy's arrays, and through moves between devices."""

import fake_cupy
import numpy as np
from harness import assert_close, normal

import stagejit as sj
from stagejit.func import grad, hessian, jacobian, vmap

fake_cupy.needed()
X = normal(3, 2)


def test_what_is_made_under_vmap_is_where_it_would_be_for_one_example():
    def f(x):
        ones = np.ones(2, like=x) * grad(np.sum)(x) * sj.tensor([1.0, 1.0], device="cuda")
        return np.zeros_like(x) + ones * x, x.to("cpu"), x * (sj.nn.Dropout(0.5)(x) < np.inf)

    found = vmap(f, randomness="different")(sj.tensor(X, device="cuda"))
    assert [y.device for y in found] == ["cuda:0", "cpu", "cuda:0"]
    for y in found:
        assert_close(y, X)


def test_batches_and_their_cotangents_move_between_devices():
    for here, there in [("cpu", "cuda"), ("cuda:0", "cpu")]:
        x = sj.tensor(X, device=here)

        def cubes(x, there=there):
            return x.to(there) ** 3

        found = [
            jacobian(lambda x, here=here: cubes(x).to(here))(x[0]),
            vmap(hessian(lambda x: cubes(x).sum()))(x),
            grad(lambda x: vmap(vmap(grad(cubes)))(x).sum())(x),
        ]
        for y, expected in zip(found, [np.diag(3 * X[0] ** 2), 6 * X[:, None] * np.eye(2), 6 * X]):
            assert y.device == here
            assert_close(y, expected)
