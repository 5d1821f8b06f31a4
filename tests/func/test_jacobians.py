"""`jacfwd`, `jacrev` and `laplacian`, against closed forms."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from harness import all_modes, assert_close, assert_same, compiled_modes, leaf, normal

import stagejit as sj
from stagejit.errors import GradientError
from stagejit.func import grad, jacfwd, jacrev, jvp, laplacian, vmap

both_modes = pytest.mark.parametrize("jac", [jacfwd, jacrev])
chunk_sizes = pytest.mark.parametrize("chunk_size", [None, 1, 4, 100])


@dataclass
class Layer:
    w: np.ndarray
    b: float
    name: str = "layer"


@all_modes
@both_modes
@chunk_sizes
def test_blocks_nest_as_the_results_and_then_as_the_arguments(jit, jac, chunk_size):
    def fn(layer, scale, x):
        return {"y": np.sin(layer.w @ x) * scale + layer.b, "fixed": np.ones(2)}, x * 2

    w, x = normal(2, 3), normal(3)
    blocks = jac(fn, (0, 2), has_aux=True, chunk_size=chunk_size)
    found, aux = jit(lambda w, x: blocks(Layer(w, 0.5), 3, x))(w, x)
    slopes = 3 * np.cos(w @ x)
    assert_same((found["y"][0].w, found["y"][0].b), (np.diag(slopes)[:, :, None] * x, np.ones(2)))
    assert_same((found["y"][1], aux), (slopes[:, None] * w, x * 2))
    assert_same((found["fixed"][0].w, found["fixed"][1]), (np.zeros((2, 2, 3)), np.zeros((2, 3))))


@both_modes
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (0,), (2, 0), (2, 2)])
def test_any_shape_keeps_its_dtype(jac, shape):
    x = np.ones(shape, np.float32)
    assert_same(jac(lambda x: x * x)(x), 2 * np.eye(x.size, dtype=x.dtype).reshape(shape * 2))


@all_modes
@pytest.mark.parametrize("modes", list(itertools.product([jacfwd, jacrev], repeat=3)))
def test_the_modes_nest_in_any_order(jit, modes):
    a, xs = normal(3), normal(2, 3)
    third = modes[0](modes[1](modes[2](lambda x: np.exp(a @ x))))
    assert_close(jit(vmap(third))(xs), np.einsum("n,i,j,k->nijk", np.exp(xs @ a), a, a, a))


@both_modes
def test_a_function_in_python_runs_once(jac):
    calls = []

    class Reversed(sj.Function):
        @staticmethod
        def forward(ctx, x):
            return x[::-1] * 2

        @staticmethod
        def backward(ctx, g):
            return g[::-1] * 2

    assert_close(jac(lambda x: calls.append(x) or Reversed.apply(x), chunk_size=2)(normal(3)), 2 * np.eye(3)[::-1])
    assert len(calls) == 1


def gaussian(x, width=1.0):
    return np.exp(-width * (x * x).sum())


def gaussian_laplacian(x, width=1.0):
    return (4 * width**2 * (x * x).sum() - 2 * width * x.size) * gaussian(x, width)


@all_modes
@chunk_sizes
@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3)])
def test_the_laplacian_of_a_gaussian(jit, chunk_size, shape):
    x = normal(*shape) / 2
    assert_close(jit(lambda x: laplacian(gaussian, chunk_size=chunk_size)(x, width=0.7))(x), gaussian_laplacian(x, 0.7))


@all_modes
def test_the_laplacian_sums_over_all_the_chosen_arguments(jit):
    def fn(layer, fixed, x):
        return (layer.w**3).sum() * layer.b**2 * fixed**2 + x[0] * x[1] ** 2

    w, x = normal(2, 2), normal(2)
    expected = 9 * (6 * w.sum() * 0.25 + 2 * (w**3).sum()) + 2 * x[0]
    assert_close(jit(lambda w, x: laplacian(fn, (0, 2))(Layer(w, 0.5), 3.0, x))(w, x), expected)


@all_modes
def test_the_laplacian_nests(jit):
    a, xs = normal(3), normal(4, 3)
    once, values, square = laplacian(lambda x: np.sin(a @ x)), np.sin(xs @ a), a @ a
    assert_close(jit(vmap(once))(xs), -square * values)
    assert_close(jit(vmap(laplacian(once)))(xs), square**2 * values)
    assert_close(jit(vmap(grad(once)))(xs), -square * np.cos(xs @ a)[:, None] * a)
    assert_close(jit(lambda x: jvp(once, (x,), (a,))[1])(xs[0]), -(square**2) * np.cos(xs[0] @ a))


@compiled_modes
def test_the_laplacian_of_a_compiled_function_is_differentiated_by_a_weight(jit):
    x, width, fn = normal(3), leaf(0.7), jit(gaussian, nderivs=3)
    square = x @ x
    expected = (8 * 0.7 * square - 6) * gaussian(x, 0.7) - square * gaussian_laplacian(x, 0.7)
    assert_close(sj.grad(laplacian(fn)(x, width), [width])[0], expected)


def test_the_laplacian_of_a_linear_or_constant_function_is_zero():
    x = np.ones(3, np.float32)
    assert_same([laplacian(np.sum)(x), laplacian(lambda x: 1.0)(x)], [np.float32(0)] * 2)


@pytest.mark.parametrize("transform", [jacfwd, jacrev, laplacian])
def test_mistakes_are_named(transform):
    with pytest.raises(TypeError, match=f"{transform.__name__} takes a function"):
        transform(3)
    with pytest.raises(ValueError, match="chunk_size"):
        transform(np.sum, chunk_size=0)
    with pytest.raises(ValueError, match="argnums is 1"):
        transform(np.sum, 1)(np.ones(2))
    with pytest.raises(TypeError, match="floating-point"):
        transform(np.sum)(np.arange(2))


def test_the_laplacian_needs_a_scalar():
    with pytest.raises(GradientError, match=r"laplacian needs a function that returns one scalar, not shape \(2,\)"):
        laplacian(np.sin)(np.ones(2))
