"""Indexing, assignment and views, against NumPy."""

import numpy as np
import pytest
from harness import (
    all_modes,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    compiled_modes,
    leaf,
    normal,
    weighted_sum,
)

import stagejit as sj

X = normal(3, 4, 5)
MASK = X > 0
S = np.s_
INDICES = [
    *(S[1], S[-1, 2], S[0, 1, -2], S[np.int8(1)], S[()], S[...], S[None], S[1:], S[::-1], S[:, 3:0:-2], S[5:], S[2:1]),
    *(S[..., 1], S[1, ..., None, ::2], S[-9:9, None, -1], S[0, 1, 2, ...], S[np.int64(1) :, :: np.int32(2)]),
    *(S[[2, 0, 2]], S[:, [-1, 0]], S[[0, 1], [1, 2]], S[[0, 1], :, [1, 2]], S[:, [0, 1], [1, 2]], S[1, :, [0, 4]]),
    *(S[:, 1, [0, 4]], S[[[0], [2]], [1, 3]], S[[]], S[:, []], S[np.array(1)], S[[0, 1], None, [1, 2]]),
    *(S[None, [0, 1]], S[..., np.array([[1, 1], [0, 4]], np.uint8)], S[::-1, [1], 1:3], S[:, [0], ..., [1]]),
    *(S[(0, 1), (1, 2)], S[np.array(1), :, np.array(2)], S[range(2)], S[[], []]),
    *(S[MASK], S[MASK[:, :, 0]], S[:, MASK[0]], S[[True, False, True]], S[1, MASK[0, :, 0], ::2], S[MASK & False]),
    *(S[[True, False, True], :, [0, 1]], S[True], S[False], S[:, True, 1], S[np.True_, [0, 1]], S[..., False]),
]
BAD_INDICES = [
    *(S[3], S[:, -5], S[0, 0, 0, 0], S[..., ...], S[1.0], S[[0.5]], S[[3]], S[:, [-5]], S[[0], [4]], S["a"]),
    *(S[[0, 1], [0, 1, 2]], S[[True, False]], S[MASK[0]], S[[None]], S[2**70], S[np.zeros(0)]),
]


def named(indices):
    return pytest.mark.parametrize("index", indices, ids=lambda index: "".join(repr(index).split())[:50])


@all_modes
@named(INDICES)
def test_getitem_and_its_gradient(index, jit):
    x = leaf(X)
    result = jit(lambda x: x[index])(x)
    assert_same(result, X[index])
    weights, expected = normal(*result.shape), np.zeros_like(X)
    np.add.at(expected.reshape(-1), np.arange(X.size).reshape(X.shape)[index], weights)
    assert_close(sj.grad(result, x, weights)[0], expected)


@all_modes
@named(INDICES)
def test_setitem(index, jit):
    def fn(x, value):
        whole, number, added = x.copy(), x.copy(), x.copy()
        whole[index] = value
        number[index] = 7
        added[index] += value
        return whole, number, added

    value = normal(*X[index].shape)
    assert_same(jit(fn)(sj.tensor(X), sj.tensor(value)), fn(X, value))


@named(INDICES)
def test_setitem_gradient(index):
    def fn(x, value):
        y = x * x
        y[index] = value
        return y

    assert_gradients_match_differences(fn, [X, normal(*X[index].shape[-1:])], order=2)


def random_index(rng):
    def item():
        bound = [None, *range(-4, 5)]
        return [
            int(rng.integers(-3, 3)),
            slice(rng.choice(bound), rng.choice(bound), rng.choice([None, 2, -1, -2])),
            rng.integers(-3, 3, [(), (2,), (1,), (2, 1), (0,)][rng.integers(5)]),
            rng.random([(), (3,), (4,), (3, 4), (4, 3)][rng.integers(5)]) < 0.6,
            *(slice(None), None, ...),
        ][rng.integers(7)]

    return tuple(item() for _ in range(rng.integers(5)))


def test_random_indices_read_write_and_accumulate_as_in_numpy():
    def fn(x, index, value):
        assigned, added = x.copy(), x.copy()
        assigned[index] = value
        np.add.at(added, index, value)
        return x[index], assigned, added

    rng, data = np.random.default_rng(0), normal(3, 4, 3, 3)
    for index in (random_index(rng) for _ in range(500)):
        wrapped = tuple(sj.tensor(x) if isinstance(x, np.ndarray) and rng.integers(2) else x for x in index)
        try:
            value = rng.normal(size=data[index].shape)
        except IndexError:
            with pytest.raises(IndexError):
                sj.tensor(data)[wrapped]
        else:
            assert_same(fn(sj.tensor(data), wrapped, value), fn(data, index, value))


@all_modes
@named(BAD_INDICES)
def test_bad_index_raises_index_error(index, jit):
    with pytest.raises(IndexError):
        X[index]
    with pytest.raises(IndexError):
        jit(lambda x: x[index])(sj.tensor(X))
    x = sj.tensor(X)
    with pytest.raises(IndexError):
        jit(lambda x: x.__setitem__(index, 1.0))(x)
    assert_same(x, X)


@all_modes
def test_tensor_indices_are_read_on_each_call(jit):
    def fn(x, i, j):
        y = x.copy()
        y[i, j] = x[j[0], 0]
        return x[i], x[:, i, j], x[i[0]], y

    run = jit(fn)
    for i, j in [([0, 2], [1, 1]), ([-1, -1], [-3, 2])]:
        i, j = np.array(i), np.array(j, np.int32)
        assert_same(run(*map(sj.tensor, (X, i, j))), fn(X, i, j))


@all_modes
@pytest.mark.parametrize("index", [np.array([2**64 - 1], np.uint64), np.array([2**63], np.uint64)])
def test_huge_unsigned_index_acts_as_in_numpy(index, jit):
    try:
        expected = X[index]
    except IndexError:
        with pytest.raises(IndexError):
            jit(lambda x, i: x[i])(sj.tensor(X), sj.tensor(index))
    else:
        assert_same(jit(lambda x, i: x[i])(sj.tensor(X), sj.tensor(index)), expected)


@all_modes
def test_a_number_is_assigned_through_a_traced_mask(jit):
    def fn(x):
        y = x.copy()
        y[y < 0] = 0
        y[x[:, 0, 0] > 0] = np.float32(2)
        return y

    assert_same(jit(fn)(sj.tensor(X)), fn(X))


@all_modes
def test_assignment_casts_and_broadcasts(jit):
    def fn(n):
        n[0], n[1, :2], n[2] = 2.9, [-1.5, 1.5], np.ones((1, 1, 3))
        return n

    assert_same(jit(fn)(sj.tensor(np.zeros((3, 3), np.int16))), fn(np.zeros((3, 3), np.int16)))
    with pytest.raises(ValueError, match="could not broadcast"):
        jit(lambda x: x.__setitem__(0, np.ones(3)))(sj.tensor(X))


# Some of these are views in NumPy and some are copies, and a write must tell them apart in the same way.
DERIVED = """
x[1]; x[:, ::-2]; x[0, 0, 0]; x[0, 0, 0, ...]; x[[0, 1]]; x[np.array(1)]; x.T; x.mT[1:][0]; x.reshape(12, 5); x.ravel()
x.flatten(); x.T.reshape(-1); x[:, 1].reshape(-1); x[:, 1].reshape(3, 5, 1); x[0, :, 0].ravel(); x[0, 0, ::-1].ravel()
x[0, :, 0].reshape(-1); x.T.ravel(); x[1].ravel(); x.copy(); x.astype(float); +x; x * 1; x.astype(float, copy=False)
np.flip(x, 1); np.split(x, 2, 1)[1]; x[None].squeeze(); np.moveaxis(x, 0, 2); np.expand_dims(x.T, 1); np.take(x, 1, 0)
x.sum(()); np.concatenate([x]); np.clip(x, None, None); x ** 1; x.T.copy().T; x[True]; np.einsum('ijk->kij', x)
np.einsum('iij->ij', x[:, :3]); np.rot90(x); np.atleast_3d(x[0]); np.roll(x, 0); np.tile(x, 1); np.repeat(x, 1, 0)
np.pad(x, 0); np.pad(x, 0, 'edge'); np.unstack(x)[1]; np.block([x]); x.T.ravel('F'); x.ravel('F')
x.T.reshape(5, 12, order='F'); np.meshgrid(x[0, 0])[0]; np.diff(x, 0); np.einsum('ijk->ij', x)
"""


@all_modes
@pytest.mark.parametrize("expression", [x for line in DERIVED.strip().splitlines() for x in line.split("; ")])
def test_writes_are_shared_exactly_where_numpy_shares_them(expression, jit):
    derive = eval(f"lambda x: {expression}", {"np": np})

    def fn(start):
        x = start * 2
        derived = derive(x)
        derived *= 3
        seen_by_base = x.copy()
        x += 1
        return seen_by_base, derived, x

    assert_same(jit(fn)(sj.tensor(X)), fn(X))


@all_modes
def test_gradient_flows_through_a_write_to_a_view(jit):
    def fn(x):
        y = x * 1
        y[1:] *= y[:-1].copy()
        y[::-1][0] += x[0]
        return y

    x = leaf([2.0, 3.0, 5.0])
    y = jit(fn)(x)  # [a, ab, bc + a]
    assert_close(y, [2, 6, 17])
    assert_close(sj.grad(y, x, np.array([1.0, 10, 100]))[0], [131, 520, 300])


@all_modes
def test_a_returned_view_stays_a_view_of_the_argument(jit):
    x = sj.tensor([1.0, 2.0, 3.0])
    tail = jit(lambda x: x[1:])(x)
    tail += 10
    x *= 2
    assert_close(x, [2, 24, 26])
    assert_close(tail, [24, 26])


def test_a_broadcast_view_is_read_only():
    x = sj.tensor([1.0, 2.0])
    with pytest.raises((ValueError, RuntimeError), match="read-only"):
        np.broadcast_to(x, (2, 2))[0] = 5
    assert_close(x, [1, 2])


@all_modes
def test_an_index_array_may_change_before_backward(jit):
    x, index = leaf([1.0, 2.0, 3.0]), np.array([0, 0])
    loss = weighted_sum(jit(lambda x, index: x[index])(x, index))
    index[:] = 2
    assert_close(sj.grad(loss, x)[0], [normal(2).sum(), 0, 0])


@compiled_modes
def test_indexing_replays_and_differentiates(jit):
    f = jit(lambda x, i: x[0] ** 2 + (x[1:3] ** 2).sum() + (x[i] ** 3).sum())
    for index, slopes in [([3, 3], [2, 4, 6, 96]), ([0, -2], [5, 4, 33, 0])]:
        x = leaf([1.0, 2, 3, 4])
        assert sj.grad(f(x, sj.tensor(index)), [x])[0].tolist() == slopes
