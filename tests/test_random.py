"""`sj.random` draws NumPy's streams, eagerly and compiled."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import all_modes, array, assert_close, assert_same, backends, derivatives, hit, leaf

import stagejit as sj

DRAWS = {
    "scalar": lambda rng: rng.random(),
    "float32": lambda rng: rng.random((2, 3), np.float32),
    "uniform": lambda rng: rng.uniform(-1, [1, 2], (3, 2)),
    "normal": lambda rng: rng.normal(np.arange(3.0), 2),
    "standard_normal": lambda rng: rng.standard_normal(4),
    "exponential": lambda rng: rng.exponential(2, 3),
    "integers": lambda rng: rng.integers(3, 9, [2, 2], np.int32, endpoint=True),
    "one integer": lambda rng: rng.integers(100),
    "binomial": lambda rng: rng.binomial(5, 0.3, 4),
    "permutation": lambda rng: rng.permutation(6),
    "rows": lambda rng: rng.permutation(np.arange(8.0).reshape(4, 2)),
    "choice": lambda rng: rng.choice([2, 4, 6, 8], 3, replace=False, p=[0.1, 0.2, 0.3, 0.4]),
    "one choice": lambda rng: rng.choice(50),
}


@all_modes
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_draws_equal_numpys_on_every_call(jit, draw):
    ours, numpys = sj.random.default_rng(5), np.random.default_rng(5)
    f = jit(lambda x: draw(ours) * x)
    for _ in range(3):
        result = f(sj.tensor(1, np.int8))
        assert isinstance(result, sj.Tensor)
        assert_same(result, draw(numpys))


@backends
def test_a_miss_and_a_hit_each_draw_once_and_keep_the_draw_through_the_stages(backend):
    rng, (first, second) = sj.random.default_rng(0), np.random.default_rng(0).random(2)
    f, x = sj.compile(lambda x: rng.random() * x**3, backend=backend), leaf(2.0)
    missed = f(x)
    with hit(f):
        replayed = f(x)
    for y, draw in ((missed, first), (replayed, second)):
        assert [y.item(), *derivatives(y, x, 2)] == pytest.approx([8 * draw, 12 * draw, 12 * draw])


def test_a_bailout_draws_only_once():
    def noisy(x, rng):
        noise = rng.normal()
        return x + noise if x + noise > 0 else x * rng.random()

    f, ours, numpys = sj.compile(noisy), sj.random.default_rng(1), np.random.default_rng(1)
    for x in (9.0, -9.0):
        assert_close(f(sj.tensor(x), ours), noisy(x, numpys))
    with hit(f, 4):
        for x in (9.0, -9.0, -8.0, 8.0):
            assert_close(f(sj.tensor(x), ours), noisy(x, numpys))


@all_modes
def test_a_generator_made_inside_starts_again_on_each_call(jit):
    seeded = jit(lambda x: x * sj.random.default_rng(3).random(2))
    reseeded = jit(lambda x: x * sj.random.manual_seed(3).random(2))
    unseeded = jit(lambda x: x * sj.random.default_rng().random(2))
    x = sj.tensor(1.0)
    for f in (seeded, seeded, reseeded, reseeded):
        assert_close(f(x), np.random.default_rng(3).random(2))
    assert unseeded(x).tolist() != unseeded(x).tolist()


def test_threads_do_not_share_a_generator_made_inside():
    def noise(x):
        rng = sj.random.default_rng(3)
        return x * rng.random(20_000) + rng.random(20_000)

    f, x = sj.compile(noise), sj.tensor(1.0)
    expected = np.random.default_rng(3).random((2, 20_000)).sum(0)
    f(x)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(f, [x] * 30):
            assert_close(result, expected)
    assert f.misses == 1


def test_sizes_seeds_and_parameters_may_change_without_a_retrace():
    def noisy(x, seed, scale):
        return x + sj.random.default_rng(seed).normal(0, scale, x.shape)

    f = sj.compile(noisy)
    for n in (2, 3, 4):
        f(np.zeros(n), n, n / 10)
    with hit(f, 3):
        for n in (5, 6, 7):
            assert_close(f(np.zeros(n), n, n / 10), np.random.default_rng(n).normal(0, n / 10, n))


@all_modes
def test_tensor_parameters_get_gradients(jit):
    rng, loc, scale = sj.random.default_rng(2), leaf([1.0, 2.0]), leaf(3.0)
    y = jit(lambda loc, scale: rng.normal(loc, scale, (4, 2)))(loc, scale)
    noise = np.random.default_rng(2).standard_normal((4, 2))
    assert_close(y, array(loc) + 3 * noise)
    assert_same(sj.grad(y.sum(), [loc, scale]), [np.array([4.0, 4.0]), noise.sum()])


def test_bad_arguments_raise_as_in_numpy():
    rng = sj.random.default_rng(0)
    with pytest.raises(ValueError, match="scale"):
        rng.normal(0, -1)
    with pytest.raises(ValueError, match="size"):
        rng.normal(sj.tensor([[0.0], [1.0]]), 1, 3)


def test_a_copied_generator_goes_on_independently():
    rng = sj.random.default_rng(0)
    rng.random()
    draws = {each.random().item() for each in (copy.deepcopy(rng), pickle.loads(pickle.dumps(rng)), rng)}
    assert draws == {np.random.default_rng(0).random(2)[1]}


@pytest.mark.parametrize("rng", [np.random.default_rng(0), np.random], ids=["generator", "global"])
def test_numpys_generator_draws_anew_and_the_warning_names_ours(rng):
    f = sj.compile((lambda x: x * np.random.random()) if rng is np.random else (lambda x: x * rng.random()))
    with pytest.warns(RuntimeWarning, match=r"sj\.random"):
        assert len({f(sj.tensor(1.0)).item() for _ in range(12)}) == 12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_verify_holds_draws_fixed_and_rewinds_generators(dtype):
    rng = sj.random.default_rng(4)

    def noisy(x):
        inner = sj.random.default_rng().random(x.shape, x.dtype)
        return np.sin(x * rng.random(x.shape, x.dtype) + inner) * sj.random.default_generator.random((), x.dtype)

    sj.random.seed(4)
    assert "order" in str(sj.verify(noisy, (leaf([0.3, 0.8], dtype),)))
    assert rng.random().item() == sj.random.default_generator.random().item() == np.random.default_rng(4).random()
