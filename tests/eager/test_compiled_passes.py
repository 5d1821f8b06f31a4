"""A backward pass that repeats runs as one stage. `property_tests/` compares such passes with walks at random."""

import gc
import re
import threading
import weakref

import numpy as np
import pytest
from harness import assert_close, hit, leaf, normal

import stagejit as sj
from stagejit.backends import repeats
from stagejit.backends.cpu import sized
from stagejit.eager.handle import read
from stagejit.eager.passes import cache, fold, plan
from stagejit.errors import DerivativeOrderError, GradientError, VerificationError

WARM_UP = 6


def wave(**options):
    return sj.compile(lambda x, w: np.sin(x * w), **options)


def passes(model):
    """How many passes ran as one stage, how many were walked, and how many plans are kept."""
    lines = re.findall(r"(\d+) as one stage, (\d+) walked, (\d+) plan", model.jit_debug_info())
    return tuple(np.array(lines, int).sum(axis=0))


def penalty(model, x, w):
    """With u = sin(w x), the slope of the sum of u² is w sin(2 w x)."""
    u = model(x, w)
    (slope,) = sj.grad((u * u).sum(), x, create_graph=True)
    return slope, (slope * slope).sum()


def penalty_gradient(x, w):
    return (2 * w * np.sin(2 * w * x) * (np.sin(2 * w * x) + 2 * w * x * np.cos(2 * w * x))).sum(axis=0)


def step(model, rows, seed=0):
    """Checks one step against the formula, and gives its number of native calls."""
    x, w = normal(rows, 3, seed=seed), normal(3, seed=seed)
    weights, before = leaf(w), sj.counters().native_calls
    penalty(model, leaf(x), weights)[1].backward()
    assert_close(weights.grad, penalty_gradient(x, w), 1e-11)
    return sj.counters().native_calls - before


def warm(model):
    for seed in range(WARM_UP):
        step(model, 5, seed)
    return model


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_each_pass_of_a_repeated_step_is_one_native_call(backend):
    model = wave(backend=backend)
    assert step(model, 5) == 4  # the last pass has two closures to go through
    warm(model)
    before = passes(model)
    with hit(model):
        assert step(model, 5, seed=9) == 3
    assert np.subtract(passes(model), before).tolist() == [2, 0, 0]


def test_one_plan_serves_every_batch_size():
    model = wave()
    for rows in range(33, 45):
        step(model, rows)
    before, kernels = passes(model), sj.counters().kernels_compiled
    with hit(model, 15):
        assert [step(model, rows) for rows in range(45, 60)] == [3] * 15
    assert np.subtract(passes(model), before).tolist() == [30, 0, 0]
    assert sj.counters().kernels_compiled == kernels
    assert step(model, 1) == 4  # a size of 1 broadcasts differently, so no symbol stands for it


def test_sizes_that_were_equal_by_chance_may_come_apart():
    model = sj.compile(lambda x: x * x, backend="numpy")
    for rows, columns in [(n, n) for n in range(3, 10)] + [(n, 14 - n) for n in range(2, 13)]:
        x, y = leaf(normal(rows)), normal(columns)
        (x[:, None] * model(x)[:, None] * y).sum().backward()
        assert_close(x.grad, 3 * normal(rows) ** 2 * y.sum())
    assert passes(model)[0] >= 10


def test_a_size_that_follows_from_another_is_never_0_or_1():
    model = sj.compile(lambda x: x * x, backend="numpy")
    for split in [2, 3, 4, 5, 6, 7, 9, 10]:
        x, before = leaf(np.arange(10.0)), passes(model)[0] if model.misses else 0
        y = model(x)
        ((2 * y[:split]).sum() + (3 * y[split:]).sum()).backward()
        assert_close(x.grad, np.arange(10) * np.where(np.arange(10) < split, 4.0, 6.0))
        assert passes(model)[0] - before == (5 <= split <= 7)


def test_passes_that_differ_in_a_column_each_serve_every_batch_size():
    model, w = wave(backend="numpy"), normal(3)
    for rows in range(10, 50):
        x, before = leaf(normal(rows, 3)), passes(model) if model.misses else 0
        u = model(x, sj.tensor(w))
        for column in range(3):
            (slope,) = sj.grad(u[:, column].sum(), x, retain_graph=True)
            assert_close(slope, np.eye(3)[column] * w * np.cos(w * normal(rows, 3)))
    assert np.subtract(passes(model), before).tolist() == [3, 0, 0]


def test_sizes_that_change_independently_do_not_compile_at_each_step(monkeypatch):
    model, built, with_sizes = sj.compile(lambda x: x * x), [], sized.with_sizes
    for rows in (70, 3, 4, 8, 16, 32, 64):
        (2 * model(leaf(np.ones(rows)))).sum().backward()
    monkeypatch.setattr(sized, "with_sizes", lambda *args: built.append(1) or with_sizes(*args))
    for exponents in np.random.default_rng(0).integers(1, 6, (40, 5)):
        xs = [leaf(np.ones(2**exponent + at % 2)) for at, exponent in enumerate(exponents)]
        sum(model(x).mean() for x in xs).backward()
        for x in xs:
            assert_close(x.grad, np.full(len(x), 2 / len(x)))
    assert len(built) <= 6  # the walk's own stage has five ranges
    assert "too many combinations" in model.jit_debug_info()


def test_a_step_of_high_order_makes_one_plan_for_each_pass():
    model = wave(backend="numpy")
    for _ in range(16):
        x = leaf([0.3, 0.4])
        u, before = model(x, sj.tensor([2.0, 3.0])) * x, passes(model) if model.hits else 0
        for _ in range(4):
            (u,) = sj.grad(u.sum(), x, create_graph=True)
        w, at = np.array([2.0, 3.0]), np.array([0.6, 1.2])
        assert_close(u, w**3 * (at * np.sin(at) - 4 * np.cos(at)))
    assert (passes(model)[0] - before[0], passes(model)[2]) == (4, 4)


def test_a_laplacian_of_many_columns_is_compiled_within_a_few_steps():
    model, at, w = wave(backend="numpy"), normal(4, 10), normal(10)
    for _ in range(7):
        x, before = leaf(at), passes(model) if model.misses else 0
        (slope,) = sj.grad(model(x, sj.tensor(w)).sum(), x, create_graph=True)
        total = sum(sj.grad(slope[:, k].sum(), x, create_graph=True)[0][:, k] for k in range(10))
        assert_close(total, -(w * w * np.sin(w * at)).sum(axis=1))
    assert np.subtract(passes(model), before).tolist() == [11, 0, 0]


def test_a_window_that_comes_only_a_few_times_soon_stops_being_compiled():
    model = sj.compile(lambda x: x * x, backend="numpy")
    for index in np.repeat(range(60), 4):
        x = leaf(np.arange(60.0))
        (model(x)[index] * 2).backward()
        assert_close(x.grad, np.eye(60)[index] * 4 * index)
    assert 0 < passes(model)[2] < 16


def test_folds_are_not_made_while_every_one_is_unfolded(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_UNFOLDINGS", 5)
    model, unfolded, unfold = wave(backend="numpy"), [], fold.Fold.unfold
    monkeypatch.setattr(fold.Fold, "unfold", lambda *args: unfolded.append(1) or unfold(*args))
    for count in range(30):
        w = leaf(normal(3))
        loss = penalty(model, leaf(normal(5, 3)), w)[1]
        for _ in range(count):  # so that the last pass never repeats
            loss = loss + 1
        loss.backward()
        assert_close(w.grad, penalty_gradient(normal(5, 3), normal(3)), 1e-11)
    assert len(unfolded) == 5


def test_numbers_and_indices_are_not_built_into_a_plan():
    model = sj.compile(lambda x: x * x)
    for index in range(WARM_UP):
        x = leaf(np.arange(8.0))
        (model(x)[np.array([index])] * (index + 0.5)).sum().backward()
        assert_close(x.grad, np.eye(8)[index] * 2 * index * (index + 0.5))
    assert passes(model)[0] > 0


def test_a_slice_that_moves_is_not_mistaken_for_a_repeat():
    model = sj.compile(lambda x: x * x, backend="numpy")
    for index in [2, 2, 2, 2, 3, 4, 5, 6, 2]:
        x = leaf(np.arange(8.0))
        (model(x)[index:][:1] * 3).sum().backward()
        assert_close(x.grad, np.eye(8)[index] * 6 * index)
    assert passes(model)[0] >= 3


def test_a_pass_that_differs_a_little_from_the_guessed_one_is_not_taken_for_it(monkeypatch):
    model, described, describe = sj.compile(lambda x: x * x, backend="numpy"), [], cache.describe
    monkeypatch.setattr(cache, "describe", lambda nodes: described.append(1) or describe(nodes))

    def slope(loss, dtype=float, is_later=False):
        other = leaf([5.0], dtype)
        x = leaf([3.0], dtype)
        (found,) = sj.grad(loss(x, 2 * x if is_later else other).sum(), x)
        assert found.dtype == dtype
        return found.item()

    def usual(x, y):
        return model(x) * y * x

    for loss, options, expected in [
        (usual, {"is_later": True}, 216),  # where the guess has a node that the pass never visits
        (usual, {"dtype": np.float32}, 135),
        (lambda x, y: model(x) * y * y, {}, 150),
        (lambda x, y: model(x) * x * x, {}, 108),
        (lambda x, y: model(x) * y * x.detach(), {}, 90),
        (lambda x, y: model(x) * y / x, {}, 5),
    ]:
        for _ in range(WARM_UP + 2):
            described.clear()
            assert slope(usual) == 135
        assert not described
        assert slope(loss, **options) == pytest.approx(expected)


def test_a_compiled_pass_frees_the_saved_values():
    model = warm(wave())
    w, x = leaf(normal(3)), leaf(normal(5, 3))
    slope, loss = penalty(model, x, w)
    saved = weakref.ref(read(slope).data)
    del slope
    before = passes(model)[0]
    loss.backward()
    assert passes(model)[0] == before + 1
    assert saved() is None
    with pytest.raises(GradientError, match="second time"):
        loss.backward()


def test_a_tape_that_is_dropped_needs_no_garbage_collection():
    model = warm(wave())
    w, x = leaf(normal(3)), leaf(normal(5, 3))
    data = weakref.ref(read(x).data)
    gc.disable()
    try:
        penalty(model, x, w)
        del x
        assert data() is None
    finally:
        gc.enable()


def test_nderivs_counts_passes_however_they_ran():
    model = wave(nderivs=2)
    for _ in range(2 * WARM_UP):
        x, w = leaf(normal(5, 3)), leaf(normal(3))
        (second,) = sj.grad(penalty(model, x, w)[1], w, create_graph=True)
        with pytest.raises(DerivativeOrderError, match="nderivs=2"):
            sj.grad(second.sum(), w)
    assert "is walked: this function was compiled with nderivs=2" in model.jit_debug_info()


def test_forward_mode_and_vmap_go_through_a_compiled_pass():
    model, (x, w) = wave(backend="numpy"), (normal(5, 3), normal(3))

    def slope(x):
        return penalty(model, x, sj.tensor(w))[0]

    for _ in range(WARM_UP):
        _, tangent = sj.func.jvp(slope, (sj.tensor(x),), (sj.tensor(np.ones((5, 3))),))
        jacobian = sj.func.jacrev(slope)(sj.tensor(x))
        assert_close(tangent, 2 * w * w * np.cos(2 * w * x))
        assert_close(jacobian.sum(axis=(2, 3)), tangent)
        assert not tangent.requires_grad
    assert passes(model)[0] > 0


def test_a_function_in_python_is_walked_and_runs_each_time():
    calls = []

    class Doubled(sj.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            calls.append(g)
            return 2 * g

    model = wave()
    for _ in range(WARM_UP):
        x = leaf([0.0])
        Doubled.apply(model(x, leaf([3.0]))).sum().backward()
        assert_close(x.grad, [6.0])
    assert (len(calls), passes(model)) == (WARM_UP, (0, WARM_UP, 0))
    assert "is walked: it goes through a node that runs in Python" in model.jit_debug_info()


def test_an_error_in_the_data_is_the_walks_and_leaves_the_plan():
    model = sj.compile(lambda x: x * x)

    def gradient(index):
        x, indices = leaf([1.0, 2.0]), sj.tensor([0])
        loss = (model(x)[indices] * 2).sum()
        read(indices).data[0] = index  # no public call can change what the tape has saved
        return sj.grad(loss, x)[0]

    for _ in range(WARM_UP):
        gradient(0)
    with pytest.raises(IndexError):
        gradient(7)
    before = passes(model)[0]
    assert_close(gradient(1), [0.0, 8.0])
    assert passes(model)[0] == before + 1


def power_step(model, count):
    x = leaf([1.0])
    y = model(x)
    for _ in range(count):
        y = y * x
    y.sum().backward()
    assert_close(x.grad, [count + 2.0])


def test_the_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANS", 3)
    model = sj.compile(lambda x: x * x, backend="numpy")
    for count in np.repeat(range(1, 7), 4):
        power_step(model, count)
    assert passes(model) == (6, 18, 3)


def test_a_tape_that_never_repeats_is_seldom_described(monkeypatch):
    model, described, describe = sj.compile(lambda x: x * x, backend="numpy"), [], cache.describe
    monkeypatch.setattr(cache, "describe", lambda nodes: described.append(1) or describe(nodes))
    for count in range(1, 30):
        power_step(model, count)
    assert len(described) < 8
    for index in range(200):  # the same operations, with other attributes
        (model(leaf(np.ones(200)))[index] * 2).backward()
    assert len(described) < 25
    assert passes(model)[::2] == (0, 0)


def test_a_long_pass_compiles_each_distinct_segment_once(monkeypatch):
    monkeypatch.setattr(repeats, "_LONGEST_WHOLE", 50)
    monkeypatch.setattr(repeats, "_SHORTEST_SEGMENT", 12)
    built, build = [], repeats.build
    monkeypatch.setattr(repeats, "build", lambda *args: built.append(1) or build(*args))
    model, count = sj.compile(lambda x, w: x * w), 150
    for _ in range(WARM_UP):
        y = x = leaf([1.0, 2.0])
        w = leaf([0.9, 1.1])
        for _ in range(count):
            y = 0.5 * (model(y, w) + y)
        (slope,) = sj.grad(y.sum(), x, create_graph=True)
        before = sj.counters().native_calls
        assert_close(sj.grad(slope.sum(), w)[0], count / 2 * np.array([0.95, 1.05]) ** (count - 1))
    assert len(built) < 16 < sj.counters().native_calls - before < count / 2


def test_threads_share_plans_and_one_tape():
    model, failures = warm(wave()), []
    w, x = leaf(normal(3)), leaf(normal(5, 3))
    losses = [penalty(model, x, w)[1] for _ in range(20)]

    def work(is_walked):
        try:
            for loss in losses:
                with cache.using_pass_cache(False if is_walked else None):
                    (found,) = sj.grad(loss, w, retain_graph=True)
                assert_close(found, penalty_gradient(normal(5, 3), normal(3)), 1e-11)
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(flag,)) for flag in (False, True, False)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not failures


def test_verify_checks_compiled_passes(monkeypatch):
    model, arguments, run = wave(nderivs=2), (leaf(normal(5, 3)), leaf(normal(3))), plan.Plan.run
    sj.verify(model, arguments)

    def wrong_run(*args):
        return {edge: x._replace(data=1.01 * x.data) for edge, x in run(*args).items()}

    monkeypatch.setattr(plan.Plan, "run", wrong_run)
    with pytest.raises(VerificationError, match="each backward pass as one stage"):
        sj.verify(model, arguments)


def test_an_environment_variable_keeps_passes_walked(monkeypatch):
    monkeypatch.setenv("STAGEJIT_WALK_PASSES", "1")
    model = warm(wave())
    assert (step(model, 5), passes(model)[0]) == (4, 0)
