"""Fusion groups, and inputs on which fusers go wrong."""

import numpy as np
import pytest
from graph_examples import wasteful_graph
from harness import all_modes, assert_close, assert_same, compiled_modes, leaf, normal, operations, stages
from scipy.special import expit

import stagejit as sj
from stagejit.fuse.groups import fusion_groups
from stagejit.fuse.launches import launches
from stagejit.fuse.loop_ir import Loop
from stagejit.fuse.lowering import lower

MOVEMENTS = {"slice", "reshape", "transpose", "broadcast", "concatenate"}


def unfused(stage):
    """The arithmetic that stands outside every group."""
    lines = [line for line in stage.splitlines() if not line.startswith("    ")]
    return [name for name in operations("\n".join(lines)) if name not in MOVEMENTS]


def forward_stage(jit, fn, *arrays):
    f = jit(fn)
    assert_same(f(*arrays), fn(*arrays))
    return stages(f.compiled.graph_for(*arrays))[0]


def lstm_cell(x, h, c, w_x, w_h, bias):
    i, f, g, o = np.split(x @ w_x.T + h @ w_h.T + bias, 4, axis=1)
    c = expit(f) * c + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(c), c


@compiled_modes
@pytest.mark.parametrize("fn", [lstm_cell, lambda *args: np.concatenate(lstm_cell(*args))], ids=["pair", "joined"])
def test_an_lstm_cell_is_its_products_and_one_group(fn, jit):
    arrays = normal(3, 7), normal(3, 5), normal(3, 5, seed=1), normal(20, 7), normal(20, 5), normal(20)
    stage = forward_stage(jit, fn, *arrays)
    assert (stage.count("fusion group"), unfused(stage)) == (1, ["matmul", "matmul"])


@compiled_modes
@pytest.mark.parametrize(
    "fn",
    [lambda x, y: np.multiply(*np.split(x + y, 2, 1)), lambda h, c: np.concatenate([h + c, h * c])],
    ids=["split", "concatenate"],
)
def test_splits_and_concatenations_fuse(fn, jit):
    stage = forward_stage(jit, fn, normal(4, 6), normal(4, 6, seed=1))
    assert (stage.count("fusion group"), unfused(stage)) == (1, [])


@compiled_modes
def test_a_backward_is_one_group(jit):
    f, a, b = jit(lambda a, b: (a * b) * b), leaf([2.0, 3.0]), leaf([5.0, 7.0])
    assert [g.tolist() for g in sj.grad(f(a, b).sum(), [a, b])] == [[25, 49], [20, 42]]
    backward = stages(f.compiled.graph_for(a, b))[1]
    assert (backward.count("fusion group"), unfused(backward)) == (1, [])


@compiled_modes
def test_two_operations_are_a_group_and_one_is_not(jit):
    assert forward_stage(jit, lambda x: expit(expit(x)), normal(4)).count("fusion group") == 1
    assert forward_stage(jit, lambda x: expit(x), normal(4)).count("fusion group") == 0


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    result[...] = x
    return result


def read_only(x):
    return np.frombuffer(x.tobytes()).reshape(x.shape)


LAYOUTS = [lambda x: x, np.asfortranarray, unaligned, read_only, lambda x: x.astype(">f8")]


@all_modes
def test_any_strides_hit_the_same_trace(jit):
    f, one = jit(lambda x, one: ((x * one) ** 3).reshape(-1)), sj.tensor(1.0)
    assert_close(f(np.ones((3, 2)), one), np.ones(6))
    for layout in LAYOUTS:
        assert_close(f(layout(np.arange(6.0).reshape(2, 3).T[::-1]), one), [8, 125, 1, 64, 0, 27])
    assert_close(f(np.broadcast_to([2.0, 3.0], (3, 2)), one), [8, 27] * 3)


@all_modes
def test_cotangents_of_any_strides(jit):
    f, data = jit(lambda x: x**3), normal(3, 2)
    x = leaf(data)
    assert_close(sj.grad(f(x).sum(), x)[0], 3 * data**2)
    assert_close(sj.grad((f(x).T[::-1] * data.T).sum(), x)[0], 3 * data**2 * data[:, ::-1])
    for cotangent in [np.broadcast_to(2.0, (3, 2)), *(layout(data[::-1]) for layout in LAYOUTS)]:
        assert_close(sj.grad(f(x), x, cotangent)[0], 3 * data**2 * cotangent)


@all_modes
@pytest.mark.parametrize("make", [sj.tensor, np.array])
def test_reading_what_is_being_written(make, jit):
    def fn(x):
        x += x[::-1]

    x = make([1.0, 2.0, 4.0])
    jit(fn)(x)
    assert_close(x, [5, 4, 5])


@all_modes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions_of_an_empty_array(jit):
    x = leaf(np.zeros((0, 3)))
    results = jit(lambda x: (x.sum(0), x.prod(0), x.mean(0)))(x)
    assert_same(results, [np.zeros(3), np.ones(3), np.full(3, np.nan)])
    for result in results:
        assert sj.grad(result.sum(), x, retain_graph=True)[0].shape == (0, 3)
    with pytest.raises(ValueError, match="zero-size"):
        jit(lambda x: x.max(0))(x)


@all_modes
def test_reductions_of_a_scalar(jit):
    x = leaf(3.0)
    results = jit(lambda x: (x.sum(), x.prod(), x.mean(), x.max()))(x)
    assert_same(results, [np.array(3.0)] * 4)
    assert_close(sj.grad(results, x)[0], 4)


@all_modes
def test_promotion(jit):
    results = jit(lambda x, n: (x * 0.1, x * np.array(0.1), x * n))(sj.tensor([3], np.float32), np.int32([2]))
    assert_same(results, [np.float32([0.3]), np.float64([0.3]), np.float64([6])])


@all_modes
def test_nan_passes_through_comparisons(jit):
    assert_close(jit(np.maximum)(sj.tensor([np.nan, 1]), sj.tensor([0, np.nan])), [np.nan, np.nan])
    f = jit(lambda x: (x.max(), x.min()))
    for length, place in [(3, 1), (37, 0), (37, 20), (37, 36)]:
        x = np.arange(float(length))
        x[place] = np.nan
        assert_same(f(sj.tensor(x)), [np.nan, np.nan])


@all_modes
def test_float32_sums_accumulate_in_blocks(jit):
    total = jit(lambda x: x.sum())(sj.tensor(np.full(2**22, 0.1, np.float32)))
    assert total.dtype == np.float32
    assert total.item() == pytest.approx(419430.406, rel=1e-6)


@all_modes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_integer_division_does_not_trap(jit):
    quotient, left = jit(lambda x, y: (x // y, x % y))(sj.tensor([-7, 7, 5, -(2**63)]), sj.tensor([2, -2, 0, -1]))
    assert (quotient.tolist(), left.tolist()) == ([-4, -4, 0, -(2**63)], [1, -1, 0, 0])


@all_modes
def test_an_index_is_checked_on_a_hit(jit):
    f, x = jit(lambda x, i: x[i]), leaf([1.0, 2.0, 3.0])
    assert_close(f(x, np.array([0, 1])), [1, 2])
    for bad in (3, -4, 2**62, -(2**63)):
        with pytest.raises(IndexError):
            f(x, np.array([0, bad]))
    y = f(x, np.array([-1, -3]))
    assert_close(y, [3, 1])
    assert_close(sj.grad(y.sum(), x)[0], [1, 0, 1])


@all_modes
def test_nothing_is_reassociated(jit):
    result = jit(lambda s, m: s + 1e20 * (1 - m))(sj.tensor(0.25, np.float32), sj.tensor(1, np.float32))
    assert (result.item(), result.dtype) == (0.25, np.float32)


@all_modes
@pytest.mark.parametrize("rows", [2, 23, 64, 20_001])
@pytest.mark.parametrize("row", [[2], [2, 0, 2]])
def test_a_broadcast_index_scatters_every_term(jit, rows, row):
    f = jit(lambda x, index, weights: (x[np.broadcast_to(index, weights.shape)] * weights).sum())
    x, weights = leaf(np.ones(4)), np.cos(np.arange(rows * len(row))).reshape(rows, -1)
    (slope,) = sj.grad(f(x, np.array(row), weights), [x])
    assert_close(slope, np.bincount(row, weights.sum(0), 4), 1e-9)


def test_fusion_groups_a_chain():
    groups = fusion_groups(lower(wasteful_graph(), True))
    assert [[node.primitive.name for node in group] for group in groups] == [["tanh", "add", "mul"]]


def stores_of_each_loop(fn, *arrays):
    graph = lower(sj.trace(fn, [sj.tensor(x) for x in arrays])[0].graph, True)
    return [len(launch.stores) for launch in launches(graph, fuse=True) if isinstance(launch, Loop)]


@compiled_modes
def test_a_mean_does_not_end_the_loop_that_it_is_part_of(jit):
    def loss_and_slope(x):
        y = np.tanh(x)
        return (y * y).mean(), y * (1 - y * y)

    assert stores_of_each_loop(loss_and_slope, normal(9)) == [2, 1]
    assert_same(jit(loss_and_slope)(normal(9)), loss_and_slope(normal(9)))


@compiled_modes
def test_a_cheap_value_is_computed_again_and_a_costly_one_is_stored(jit):
    def layer(x, weights):
        y = np.tanh(x)
        slope = 1 - y * y
        return ((slope * x) @ weights) * slope + y

    arrays = normal(5, 7), normal(7, 7)
    assert stores_of_each_loop(layer, *arrays) == [2, 1]  # `y` and the product's factor, and then the result
    assert_same(jit(layer)(*arrays), layer(*arrays))
