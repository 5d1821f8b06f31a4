"""Tensors that hold JAX's arrays, and what the "jax" back end does without x64 mode."""

import numpy as np
import pytest
from extras import optional
from harness import as_tensors, assert_same, assert_towers_close, gradient_tower, normal, on_hits
from quick_xla import compile_quickly

import stagejit as sj

jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")
mpmath = optional("mpmath")


def test_the_eager_tape_runs_on_jax_arrays(monkeypatch):
    compile_quickly(monkeypatch)

    def fn(x):
        return np.maximum(x[[1, 1]] @ x.T, 0)

    with jax.enable_x64(True):
        x = sj.tensor(jnp.asarray(normal(2, 2)), requires_grad=True)
        assert fn(x).device == sj.grad(x.sum(), x)[0].device == "jax"
        assert_towers_close(gradient_tower(fn, [x], 2), gradient_tower(fn, as_tensors([normal(2, 2)]), 2))


def test_jax_data_chooses_its_back_end_and_stays_there():
    compiled, other = sj.compile(lambda x, y: x * y), np.ones(1000, np.float32)
    x = sj.tensor(other, requires_grad=True, device="jax")
    result = compiled(x, other)
    other[:] = 5
    assert result.device == "jax" and "backend: jax" in compiled.jit_debug_info()
    assert_same([result, sj.grad(result.sum(), x)[0]], [np.ones(1000, np.float32)] * 2)


def test_jaxs_own_transforms_and_settings_change_nothing():
    def inside(y):
        x = sj.tensor([8.0], np.float32, device="jax")
        return y * np.log2(x).item()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.jit(inside)(2.0) == 6


def test_a_stage_is_one_call_and_is_compiled_once():
    fn, counts = on_hits(lambda x: np.exp(x).sum(), "jax"), [sj.counters()]
    for _ in range(2):
        fn(np.ones(3, np.float32))
        counts.append(sj.counters())
    assert np.diff([(x.native_calls, x.kernels_compiled) for x in counts], axis=0).tolist() == [[1, 1], [1, 0]]


def test_without_x64_mode_integers_are_exact_and_float64_raises():
    def fn(x, i):
        return x[i % 3] * 0.5, i * 3 + x.argmax()

    x, i = np.float32([1, 3, 2]), np.array([2**40, -1])
    double = on_hits(lambda x: x + 1, "jax")
    with jax.enable_x64(True):
        assert double(np.array(2.0**-40)).item() == 1 + 2.0**-40
    with jax.enable_x64(False):
        assert_same(on_hits(fn, "jax")(x, i), fn(x, i))
        assert_same(sj.tensor(i, device="jax") * 3, i * 3)
        assert_same(on_hits(lambda x: (x.astype(float) + 2**40 - 2**40).astype(x.dtype), "jax")(x), x)
        for attempt in (
            lambda: double(np.array(1.0)),
            lambda: on_hits(lambda x: x * np.array(0.1), "jax")(x),
            lambda: sj.tensor(1.0, device="jax"),
            lambda: sj.tensor(x, device="jax") * np.ones(3),
        ):
            with pytest.raises(TypeError, match="x64"):
                attempt()


def test_the_functions_that_replace_xlas_own_are_accurate():
    wide = np.concatenate([np.linspace(-710, 710, 41), np.linspace(-1.1, 1.1, 40)])
    unit = np.append(np.linspace(-0.999, 0.999, 40), [-0.41417737944248123, 1e-17, -1e-300])
    cases = [
        (np.sinh, mpmath.sinh, wide),
        (np.cosh, mpmath.cosh, wide),
        (np.exp2, lambda x: 2**x, wide),
        (np.log1p, mpmath.log1p, np.append(unit, 1e308)),
        (np.arctanh, mpmath.atanh, unit),
        (np.log2, lambda x: mpmath.log(x, 2), np.append(1 + unit, [2.3e-308, 1.7e308])),
    ]
    with jax.enable_x64(True), mpmath.workprec(1200):
        found = on_hits(lambda xs: [case[0](x) for case, x in zip(cases, xs)], "jax")([case[2] for case in cases])
        for result, (_, exact, xs) in zip(found, cases):
            np.testing.assert_array_max_ulp(result.numpy(), [float(exact(mpmath.mpf(x))) for x in xs], 4)
