"""`sj.func.vmap`. The oracle is a loop over the examples."""

import gc
import weakref
from itertools import product

import numpy as np
import pytest
from extras import optional
from harness import all_modes, assert_close, assert_same, backends, compiled_modes, hit, leaf, normal, operations
from harness import weighted_sum as total
from primitive_cases import applying, cases, differentiable

import stagejit as sj
from stagejit.errors import GradientError, TracingError
from stagejit.func import grad, hessian, jacobian, jvp, vmap

jax = optional("jax")

pytestmark = pytest.mark.filterwarnings("ignore:.*Scaled.backward uses")  # its tensor `ctx.two` is a true constant


def looped(fn, dims):
    def call(*args):
        size = next(len(x) for x, dim in zip(args, dims) if dim is not None)
        return np.stack([fn(*[x if dim is None else x[i] for x, dim in zip(args, dims)]) for i in range(size)])

    return call


def subsets(count):
    """Which operands are mapped. Of more than four, only one or all are, or there would be hundreds of cases."""
    every = [dims for dims in product((0, None), repeat=count) if 0 in dims]
    return [dims for dims in every if count <= 4 or dims.count(0) in (1, count)]


@cases()
def test_each_primitive_is_batched(primitive, example):
    fn, rng = applying(primitive, example), np.random.default_rng(0)

    def batch_of(x):
        if isinstance(x, tuple):
            return rng.uniform(example.low, example.high, (2, *x))
        return np.stack([x, np.flip(x) if x.dtype.kind != "f" else x + 0.01])

    batches = list(map(batch_of, example.operands))
    for dims in subsets(len(batches)):
        args = [
            sj.tensor(x[0] if dim is None else x, requires_grad=x.dtype.kind == "f") for x, dim in zip(batches, dims)
        ]
        actual, expected = vmap(fn, dims)(*args), looped(fn, dims)(*args)
        assert_same(actual, expected)
        if differentiable(primitive, example) and expected.requires_grad:
            by = tuple(at for at, x in enumerate(args) if x.requires_grad)
            gradient = grad(lambda *args: total(np.sin(fn(*args))), by)
            for at, found in enumerate(vmap(gradient, dims)(*args)):
                assert_close(found, looped(lambda *args, at=at, g=gradient: g(*args)[at], dims)(*args), 1e-9)
            outer = [grad(lambda *args, way=way, dims=dims: total(way(fn, dims)(*args)), by) for way in (vmap, looped)]
            for pair in zip(outer[0](*args), outer[1](*args)):
                assert_close(*pair, 1e-9)


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2)), ((2, 1, 3), (2, 3, 1))])
def test_products_with_vectors(shapes):
    for dims in subsets(2):
        args = [normal(*(shape if dim is None else (4, *shape))) for shape, dim in zip(shapes, dims)]
        assert_close(vmap(np.matmul, dims)(*args), looped(np.matmul, dims)(*args))


@all_modes
def test_axes_and_nesting(jit):
    def f(p, c, *, shift):
        return {"y": p["x"] * p["w"] + c + shift, "w": 2 * p["w"], "rest": (1.5, None)}

    x, w, c = normal(2, 5), normal(2), normal(5, 1)
    mapped = vmap(f, ({"w": None, "x": -1}, 0), {"y": 1, "w": None, "rest": 0}, chunk_size=2)
    found = jit(lambda *args: mapped(*args, shift=1.0))({"x": x, "w": w}, c)
    assert_same([found["y"], found["w"], found["rest"][0]], [x * w[:, None] + c.T + 1, 2 * w, np.full(5, 1.5)])
    assert found["rest"][1] is None
    table = jit(lambda x, y: vmap(lambda a: vmap(lambda b: a - b)(y))(x))(x[0], w)
    assert_close(table, x[0][:, None] - w)


@all_modes
def test_a_chunk_size_may_be_a_numpy_integer(jit):
    assert_close(jit(lambda x: vmap(np.sin, chunk_size=np.int64(3))(x))(normal(7)), np.sin(normal(7)))


def test_a_shared_array_of_labels_is_left_as_it_is():
    assert vmap(lambda x, names: x * len(names[1]), (0, None))(np.ones(2), np.array(["H", "He"])).tolist() == [2, 2]


@pytest.mark.parametrize("size", [0, 1])
def test_small_batches(size):
    f = sj.compile(lambda x, i: (x @ np.eye(3))[i].sum() + x.max(), backend="numpy")
    for fn in (f, f.__wrapped__):
        found = vmap(grad(fn))(np.tile([0.0, 1, 2], (size, 1)), np.zeros((size, 2), int))
        assert_same(found, np.tile([2.0, 0, 1], (size, 1)))


@all_modes
def test_an_index_stays_within_its_own_example(jit):
    pick, tables = jit(vmap(lambda table, i: table[i])), np.arange(6.0).reshape(2, 3)
    assert pick(tables, np.array([-1, -3])).tolist() == [2, 3]
    with pytest.raises(IndexError):
        pick(tables, np.array([3, 0]))


@all_modes
def test_writes_and_stops_inside(jit):
    w = leaf([1.0, 2.0])

    def f(x):
        y = w * 1
        row = y[1:]
        y[0] = x[0] * x.detach()[1]
        with sj.no_grad():
            row += x[1]
        return y * row

    x = leaf(normal(3, 2))
    actual, expected = jit(vmap(f))(x), looped(f, (0,))(x)
    assert_same([actual, *sj.grad(total(actual), [x, w])], [expected, *sj.grad(total(expected), [x, w])])


def test_compiled_per_example_gradients_are_hand_batched_code():
    w, v = normal(3, 8), normal(8, 8)
    compiled = sj.compile(lambda w, v, x: vmap(grad(lambda x: np.tanh(np.tanh(x @ w) @ v).sum()))(x))
    by_hand = sj.compile(lambda w, v, x: grad(lambda x: np.tanh(np.tanh(x @ w) @ v).sum())(x))
    x = normal(50, 3)
    listing = compiled.graph_for(w, v, x)
    assert operations(listing).count("matmul") == 4
    assert compiled.profile(w, v, x).flops == by_hand.profile(w, v, x).flops
    assert listing.count("fusion group") <= by_hand.graph_for(w, v, x).count("fusion group")


@backends
def test_sizes_and_numbers_may_change_in_a_compiled_vmap(backend):
    def f(x, index, rate):
        return vmap(grad(lambda row, i: rate * (row[i] * (row @ np.eye(3)).sum())))(x, index)

    compiled = sj.compile(f, backend=backend)
    for size in range(4, 10):
        args = normal(size, 3), np.arange(size) % 3, 1 / size
        assert_close(compiled(*args), f(*args))
    assert (compiled.misses, compiled.hits) == (3, 3)


@backends
def test_a_compiled_function_is_batched_once_for_all_sizes(backend):
    w = leaf(normal(3, 2))
    compiled = sj.compile(lambda x, i: np.sin(x @ w)[i].sum(), backend=backend)
    vmap(grad(compiled))(normal(2, 3), np.zeros((2, 1), int))
    for size, length in [(3, 1), (4, 1), (5, 1), (6, 2), (7, 3), (8, 4)]:
        args = normal(size, 3), np.arange(size * length).reshape(size, length) % 2
        actual, expected = vmap(grad(compiled))(*args), looped(grad(compiled.__wrapped__), (0, 0))(*args)
        assert_same([actual, *sj.grad(total(actual), w)], [expected, *sj.grad(total(expected), w)])
    with hit(compiled):
        vmap(compiled)(leaf(normal(9, 3)), np.zeros((9, 5), int))
    assert compiled.misses == 2
    assert compiled.jit_debug_info().count("stage 0") <= 5


def test_a_compiled_function_that_returns_a_view_under_vmap():
    tail = sj.compile(lambda y: y[1:], backend="numpy")

    def f(x):
        y = x * 1
        tail(y)[...] = 7
        return y

    assert vmap(f)(np.zeros((2, 2))).tolist() == [[0, 7]] * 2
    assert tail.misses == 1


def test_what_a_batched_stage_cannot_do_is_a_visible_fallback():
    held = []
    noisy = sj.compile(lambda x: x + sj.random.default_generator.random(), backend="numpy")
    capturing = sj.compile(lambda y: y * held[0], backend="numpy")
    assert len(set(vmap(noisy, randomness="different")(np.zeros(3)).tolist())) == 3
    assert "under vmap, it draws random numbers" in noisy.jit_debug_info()
    assert vmap(lambda x: held.append(x) or capturing(x))(np.arange(3.0)).tolist() == [0, 1, 4]
    assert "fallback" in capturing.jit_debug_info()
    with pytest.raises(TracingError, match="can't branch"):
        vmap(sj.compile(lambda x: x if x > 0 else -x, backend="numpy"))(np.array([1.0, -1.0]))


@all_modes
def test_randomness(jit):
    def draws(randomness, chunk_size=None):
        def f(x):
            rng = sj.random.default_rng(5)
            return vmap(
                lambda x: (x + rng.normal(size=2), rng.permutation(4)), 0, 0, randomness, chunk_size=chunk_size
            )(x)

        return jit(f)(np.zeros(3))

    rng = np.random.default_rng(5)
    assert_same(draws("different"), [rng.normal(size=(3, 2)), np.stack([rng.permutation(4) for _ in range(3)])])
    rng = np.random.default_rng(5)
    assert_same(draws("same", 2), [np.tile(rng.normal(size=2), (3, 1)), np.tile(rng.permutation(4), (3, 1))])
    with pytest.raises(TracingError, match="randomness='different'"):
        draws("error")


class Scaled(sj.Function):
    """`w * exp(x)`, with gradients twice the true ones, so that ignoring `backward` shows."""

    @staticmethod
    def forward(ctx, x, w):
        y = w * np.exp(x)
        ctx.save_for_backward(x, y)
        ctx.two = np.ones_like(x) * 2
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return ctx.two * g * y, 2 * g * np.exp(x)


@sj.traceable
class TracedScaled(Scaled):
    pass


class InNumpy(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = np.cos(x.numpy())
        return np.sin(x.numpy())

    @staticmethod
    def backward(ctx, g):
        return g.numpy() * ctx.slope


@pytest.mark.parametrize("function", [Scaled, TracedScaled])
@pytest.mark.parametrize("where", ["nowhere", "inside", "outside"])
def test_a_function_keeps_its_own_backward(function, where):
    def f(x, w):
        return (function.apply(x, w) ** 2).sum() * function.apply(w, w)

    def everything(mapped, f, x, w):
        def both(x, w):
            return mapped(grad(f), (0, None))(x, w).sum() * mapped(f, (0, None))(x, w).sum()

        nested = mapped(mapped(hessian(f), (0, None)), (None, 0))
        return *grad(both, (0, 1))(x, w), nested(x, np.stack([w, 2 * w]))

    args = 0.3 * normal(3, 2), np.array(0.4)
    run = sj.compile(everything, backend="numpy", enabled=where == "outside")
    inner = sj.compile(f, backend="numpy", enabled=where == "inside")
    for pair in zip(run(vmap, inner if where == "inside" else f, *args), everything(looped, f, *args)):
        assert_close(*pair)
    for compiled, used in [(run, where == "outside"), (inner, where == "inside")]:
        assert not used or (compiled.misses and "fallback" not in compiled.jit_debug_info())


def test_only_an_opaque_function_loops(monkeypatch):
    calls, forward = [], Scaled.forward
    monkeypatch.setattr(Scaled, "forward", staticmethod(lambda *args: calls.append(1) or forward(*args)))
    vmap(grad(TracedScaled.apply))(np.ones(9), np.ones(9))
    assert len(calls) == 1


@all_modes
def test_a_function_in_numpy(jit):
    x = normal(3)
    found = jit(lambda x: (vmap(grad(InNumpy.apply))(x), jacobian(InNumpy.apply)(x)))(x)
    assert_same(found, [np.cos(x), np.diag(np.cos(x))])
    with pytest.raises(GradientError, match="tensor operations"):
        jit(lambda x: jvp(InNumpy.apply, (x,), (x,)))(x)


class AsArrays(sj.Function):
    """Converts as SciPy does, which raises in a pass that is recorded."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return np.sin(np.asarray(x))

    backward = staticmethod(lambda ctx, g: np.asarray(g) * np.cos(np.asarray(*ctx.saved_tensors)))


class Doubling(sj.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: np.multiply(g, 2, out=g))


@all_modes
def test_a_backward_runs_as_it_does_on_the_plain_tape(jit):
    f, x = AsArrays.apply, normal(3)
    found = jit(lambda x: [vmap(grad(f))(x), grad(lambda x: vmap(f)(x).sum())(x), jacobian(vmap(f))(x).sum(0)])(x)
    assert_same(found, [np.cos(x)] * 3)
    assert_same(grad(jit(lambda x: vmap(f)(x).sum()))(x), np.cos(x))
    assert_same(jit(vmap(grad(grad(lambda x: Doubling.apply(x) ** 2))))(x), np.full(3, 8.0))


class HalfInNumpy(Scaled):
    @staticmethod
    def backward(ctx, g):
        return g.numpy() * ctx.saved_tensors[1], g


class Pair(sj.Function):
    forward = staticmethod(lambda ctx, x, y: (2 * x, 3 * y))
    backward = staticmethod(lambda ctx, g, h: (2 * g, 3 * h))


@all_modes
def test_jvp_transposes_a_backward_or_raises(jit):
    x, one = np.array(0.0), np.array(1.0)
    found = jit(lambda x, v: jvp(lambda a, b: Pair.apply(a, b)[0] + TracedScaled.apply(a, b), (x, v), (v, v))[1])
    assert float(found(x, one)) == 2 + 2 + 2
    with pytest.raises(GradientError, match="tensor operations"):
        jit(lambda x, v: jvp(HalfInNumpy.apply, (x, v), (v, v)))(x, one)


def test_a_batch_is_freed_without_the_collector():
    gc.disable()
    try:
        x = leaf(normal(3, 2))
        data = weakref.ref(x.numpy().base)
        vmap(grad(lambda row, x=x: TracedScaled.apply(row, x[0]).sum()))(x)
        del x
        assert data() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("function", [Scaled, TracedScaled])
def test_verify_finds_a_wrong_backward_under_vmap(function):
    with pytest.raises(sj.VerificationError):
        sj.verify(sj.compile(vmap(function.apply), backend="numpy"), (leaf(normal(2)), leaf(normal(2))))


@compiled_modes
def test_a_module_under_vmap(jit):
    model = sj.nn.Sequential(sj.nn.Linear(2, 3, dtype=float), sj.nn.Tanh(), sj.nn.LayerNorm(3, dtype=float))
    x, parameters = normal(4, 2), list(model.parameters())
    expected = looped(jacobian(model), (0,))(x)
    actual = vmap(jacobian(jit(lambda x: model(x)).compiled))(x)
    assert_close(actual, expected)
    for pair in zip(*[sj.grad(total(y), parameters[:3]) for y in (actual, expected)]):
        assert_close(*pair, 1e-10)


def test_arrays_and_constants_follow_the_other_arguments_device():
    def f(x, w):
        return grad(np.sum)(x), x @ w

    with jax.enable_x64():
        found = vmap(f, (0, None))(np.ones((3, 2)), sj.tensor([1.0, 2.0], device="jax"))
        assert [x.device for x in found] == ["jax", "jax"]
        assert_same(found, [np.ones((3, 2)), np.full(3, 3.0)])


def _write_to(tensor, value):
    tensor += value
    return value


def _escape():
    kept = []
    vmap(kept.append)(np.ones(2))
    return kept[0] + 1


W, ONES = leaf(2.0), np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vmap(lambda x: x if x[0] > 0 else -x)(ONES), TracingError, "can't branch"),
        (lambda: vmap(lambda x: x[0].item())(ONES), TracingError, "can't branch"),
        (lambda: vmap(lambda x: x[x > 0])(ONES), TracingError, "boolean mask"),
        (lambda: vmap(lambda x: x.numpy())(ONES), TracingError, "ndarray"),
        (lambda: vmap(_write_to, (None, 0))(sj.tensor(ONES[0]), ONES), TracingError, r"test_vmap.py.*wrote to"),
        (lambda: vmap(lambda x: _write_to(x[1:], 1))(ONES), TracingError, "wrote to"),
        (lambda: vmap(lambda x: (x * W).sum().backward())(ONES), TracingError, "func.grad"),
        (lambda: vmap(lambda x: sj.grad(x.sum() * W, W))(ONES * W), GradientError, "history"),
        (lambda: vmap(lambda x: setattr(W, "grad", x[0]))(ONES), TracingError, "can't set"),
        (_escape, TracingError, "escaped"),
        (lambda: vmap(np.add)(ONES, ONES.T), ValueError, r"2 in args\[0\] and 3 in args\[1\]"),
        (lambda: vmap(np.add)(ONES, 1.0), ValueError, r"args\[1\].*None"),
        (lambda: vmap(np.add, (0,))(ONES, ONES), ValueError, "2 items"),
        (lambda: vmap(np.sin, None)(ONES), ValueError, "argument to map"),
        (lambda: vmap(np.sin, 2)(ONES), ValueError, "out of bounds"),
        (lambda: vmap(np.sin, 0, None)(ONES), ValueError, "can't be None"),
        (lambda: vmap(np.sin, randomness="any"), ValueError, "randomness"),
        (lambda: vmap(np.sin, chunk_size=0), ValueError, "chunk_size"),
        (lambda: vmap(lambda x: x + np.ones(2))(ONES), ValueError, r"\(3,\) \(2,\)"),
    ],
)
def test_bad_calls_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert vmap(np.negative)(np.ones(1)) == -1
