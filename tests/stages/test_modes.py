"""Which mode each inner gradient gets, how many sweeps that takes, and that the results stay right."""

import io
import math
import re
from itertools import groupby

import numpy as np
import pytest
from extras import optional
from harness import assert_close, backends, hit, leaf, normal, on_hits

import stagejit as sj
from stagejit.stages.modes.operators import Direction, Term, operator_of, plan_sweeps

mpmath = optional("mpmath")

ROWS, WIDTH = 200, 16


def weights(inputs=3):
    return [sj.tensor(normal(*shape) / 2) for shape in [(inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]]


def network(params, x):
    return (np.tanh(np.sin(x @ params[0]) @ params[1]) @ params[2])[..., 0]


def gradient(u, x, **options):
    return sj.grad(u.sum(), [x], **{"create_graph": True, **options})[0]


def second_derivatives(u, x):
    slopes = gradient(u, x)
    return [gradient(slopes[:, i], x)[:, i] for i in range(x.shape[1])]


def laplacian_by_tape(params, x, net=network):
    x = x.detach().requires_grad_()
    return sum(second_derivatives(net(params, x), x))


def exact_second_derivatives(params, x):
    """The chain rule for `network`, written out."""
    a, b, c = (p.numpy() for p in params)
    z = np.asarray(x) @ a
    h = np.tanh(np.sin(z) @ b)
    slope = 1 - h * h
    first, second = ([(wave * row**k) @ b for row in a] for wave, k in [(np.cos(z), 1), (-np.sin(z), 2)])
    return np.stack([((slope * q - 2 * h * slope * p * p) @ c)[:, 0] for p, q in zip(first, second)], 1)


def sweeps_in(listing):
    """How many arrays of all rows are multiplied by the square matrix, which is one for each sweep and the values."""
    return len(re.findall(rf"\[{ROWS}, {WIDTH}\] = matmul\(%\d+, %1\)", str(listing).split("stage 1")[0]))


def modes_of(compiled):
    return re.findall(r"gradients? at .*?: (.*)", compiled.jit_debug_info())


def laplacian_by_columns(params, x):
    columns = [x[:, i : i + 1].detach().requires_grad_() for i in range(3)]
    u = network(params, np.concatenate(columns, 1))[:, None]

    def by(y, column):
        return sj.grad(y, [column], np.ones_like(y.detach()), create_graph=True)[0]

    return sum(by(by(u, column), column) for column in columns)[:, 0]


def laplacian_by_transforms(params, x):
    def slope(i):
        return lambda x: sj.func.grad(lambda x: network(params, x).sum())(x)[:, i].sum()

    return sum(sj.func.grad(slope(i))(x)[:, i] for i in range(3))


def mapped(transform, finish=lambda x: x):
    return lambda params, x: finish(sj.func.vmap(transform(lambda row: network(params, row)))(x))


LAPLACIANS = {
    "tape": laplacian_by_tape,
    "columns": laplacian_by_columns,
    "transforms": laplacian_by_transforms,
    "laplacian": mapped(sj.func.laplacian),
    "trace": mapped(sj.func.hessian, lambda h: np.trace(h, axis1=1, axis2=2)),
    "einsum": mapped(sj.func.hessian, lambda h: np.einsum("nii->n", h)),
    "elements": mapped(sj.func.hessian, lambda h: h[:, 0, 0] + h[:, 1, 1] + h[:, 2, 2]),
}


@backends
@pytest.mark.parametrize("idiom", LAPLACIANS)
def test_a_laplacian_takes_one_second_order_sweep_however_it_is_written(idiom, backend):
    f, params, x = on_hits(LAPLACIANS[idiom], backend), weights(), sj.tensor(normal(ROWS, 3))
    assert_close(f(params, x), exact_second_derivatives(params, x).sum(1))
    assert modes_of(f.compiled) and all(mode.startswith("forward mode") for mode in modes_of(f.compiled))
    assert sweeps_in(f.compiled.graph_for(params, x)) == 1 + 3 + 1


def test_a_sum_with_coefficients_that_vary_by_row_collapses_too():
    def fn(params, x, scale):
        x = x.detach().requires_grad_()
        return sum(scale * x[:, i] ** 2 * each for i, each in enumerate(second_derivatives(network(params, x), x)))

    f, params, x, scale = on_hits(fn, "numpy"), weights(), normal(ROWS, 3), sj.tensor(0.3)
    assert_close(f(params, x, scale), (0.3 * x**2 * exact_second_derivatives(params, x)).sum(1))
    assert sweeps_in(f.compiled.graph_for(params, x, scale)) == 1 + 3 + 1


def test_a_coefficient_that_where_guards_stays_out_of_the_sweeps():
    def step(params, x):
        params, x = [p.detach().requires_grad_() for p in params], x.detach().requires_grad_()
        xx, yy, zz = second_derivatives(network(params, x), x)
        return sj.grad(np.where(x[:, 0] != 0, xx + yy + zz / x[:, 0], 0).sum(), params)

    params, x = weights(), sj.tensor(normal(ROWS, 3) * (np.arange(ROWS) > 0)[:, None])
    f = on_hits(step, "numpy")
    with np.errstate(all="ignore"):
        for found, expected in zip(f(params, x), step(params, x[1:]), strict=True):
            assert_close(found, expected, 1e-10)
    assert modes_of(f.compiled)[0].startswith("forward mode")


@pytest.mark.parametrize("bound", [np.tanh, lambda r: 1 / (1 + r**2), np.isnan, lambda r: np.clip(r, -1, 1)])
def test_an_infinite_coefficient_does_not_become_nan_before_a_bounded_function(bound):
    def residual(x, xx, yy, zz):
        return bound(zz + (x[:, 1] * xx + yy) / x[:, 0])

    def fn(params, x):
        x = x.detach().requires_grad_()
        return residual(x, *second_derivatives(network(params, x), x))

    f, params, x = on_hits(fn, "numpy"), weights(), normal(ROWS, 3) * [0, 1, 1]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(f(params, x), residual(x, *exact_second_derivatives(params, x).T))
    assert modes_of(f.compiled)[0].startswith("forward mode")


@pytest.mark.parametrize("step_function", [np.floor, np.sign, lambda x: x // 2])
def test_a_step_function_does_not_carry_a_tangent_to_an_infinite_slope(step_function):
    def flat_where_negative(params, x):
        return network(params, x) + np.sqrt(-np.maximum(x, 0) * step_function(x)).sum(1)

    f, params = on_hits(lambda params, x: laplacian_by_tape(params, x, flat_where_negative), "numpy"), weights()
    x = -abs(normal(ROWS, 3))
    with np.errstate(all="ignore"):
        assert_close(f(params, sj.tensor(x)), exact_second_derivatives(params, x).sum(1), 1e-10)
    assert modes_of(f.compiled)[0].startswith("forward mode")


@backends
@pytest.mark.parametrize("is_whole", [True, False])
def test_the_weights_gradient_goes_back_through_the_sweeps(is_whole, backend):
    def step(laplacian, params, x):
        params = [p.detach().requires_grad_() for p in params]
        (laplacian(params, x) ** 2).mean().backward()
        return [p.grad for p in params]

    f = on_hits((lambda *args: step(laplacian_by_tape, *args)) if is_whole else laplacian_by_tape, backend)
    params, x = weights(), sj.tensor(normal(ROWS, 3))
    found = f(params, x) if is_whole else step(f, params, x)
    assert modes_of(f.compiled)[0].startswith("forward mode")

    def loss(distance):
        moved = [p + distance * normal(*p.shape, seed=1) for p in params]
        return (exact_second_derivatives(moved, x).sum(1) ** 2).mean()

    slope = sum((g.numpy() * normal(*g.shape, seed=1)).sum() for g in found)
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-7)


def test_one_trace_serves_any_number_of_rows_and_can_be_saved():
    f, params = sj.compile(laplacian_by_tape), weights()
    for rows in (100, 150):
        f(params, normal(rows, 3))
    sj.save(f, file := io.BytesIO())
    for function in (f, sj.load(io.BytesIO(file.getvalue()))):
        with hit(function):
            assert_close(function(params, normal(7, 3)), exact_second_derivatives(params, normal(7, 3)).sum(1))
    assert all(mode.startswith("forward mode") for mode in modes_of(f))


class Cube(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (lambda params, x: network(params, np.sin(x) - np.sin(x).mean(0)), r"sum at .*test_modes.py:\d+ mixes rows"),
        (lambda params, x: network(params, Cube.apply(x)), "it goes through an sj.Function"),
        (lambda params, x: network(params, x) * np.linalg.norm(x, axis=1), "treats singular points differently"),
    ],
)
def test_the_listing_says_why_a_gradient_stays_in_reverse(net, reason):
    f, params, x = on_hits(lambda *args: laplacian_by_tape(*args, net), "numpy"), weights(), sj.tensor(normal(ROWS, 3))
    assert_close(f(params, x), laplacian_by_tape(params, x, net))
    assert re.search(f"reverse mode; .*{reason}", f.compiled.graph_for(params, x))
    assert not any(mode.startswith("forward") for mode in modes_of(f.compiled))


def test_the_gradient_of_a_gradients_norm_is_cheaper_in_reverse():
    def fn(params, x):
        x = x.detach().requires_grad_()
        return gradient(gradient(network(params, x), x) ** 2, x)

    f, params, x = on_hits(fn, "numpy"), weights(12), sj.tensor(normal(ROWS, 12))
    assert_close(f(params, x), fn(params, x))
    assert set(modes_of(f.compiled)) == {"reverse mode; that is cheaper"}


def test_without_optimisation_gradients_stay_as_written():
    f, params, x = on_hits(laplacian_by_tape, "numpy", optimize=False), weights(), normal(ROWS, 3)
    assert_close(f(params, x), exact_second_derivatives(params, x).sum(1))
    assert set(modes_of(f.compiled)) == {"reverse mode; optimize=False"}


def test_the_gradient_of_one_result_by_another_sees_every_use():
    def fn(params, x):
        x = x.detach().requires_grad_()
        xx, yy, zz = second_derivatives(network(params, x), x)
        return xx, 2 * xx + yy + zz

    f, params = on_hits(fn, "numpy"), [p.requires_grad_() for p in weights()]
    xx, total = f(params, sj.tensor(normal(ROWS, 3)))
    assert_close(sj.grad(total.sum(), [xx])[0], np.full(ROWS, 2.0))
    assert modes_of(f.compiled)[0].startswith("forward mode")


def test_an_argument_that_is_passed_twice_is_one_target():
    def fn(x, y):
        return gradient(gradient(np.sin(x) * np.cos(y), x), x)

    x = leaf(normal(ROWS))
    assert_close(on_hits(fn, "numpy")(x, x), -2 * np.sin(2 * normal(ROWS)))


def derivative_of_order(order, fn):
    def derivative(x):
        x = x.detach().requires_grad_()
        y = fn(x)
        for _ in range(order):
            y = gradient(y, x)
        return y

    return derivative


@pytest.mark.parametrize("name", ["exp(sin(x))", "1 / (2 + cos(x))", "sqrt(1 + x * x) * log(2 + x)"])
def test_the_graph_of_a_high_derivative_grows_polynomially(name):
    nodes = {}
    for order in (6, 12):
        f = on_hits(derivative_of_order(order, lambda x: eval(name, {**vars(np), "x": x})), "numpy")
        exact = mpmath.diff(lambda x: eval(name, {**vars(mpmath), "x": x}), mpmath.mpf(0.375), order)
        assert f(sj.tensor(0.375)).item() == pytest.approx(float(exact), rel=1e-10)
        nodes[order] = f.compiled.graph_for(sj.tensor(0.375)).count(" = ")
    assert nodes[12] < 2**3.5 * nodes[6]


def test_a_high_derivative_that_ends_or_is_read_is_traced_as_the_tape_runs_it():
    x = sj.tensor([0.5, 2.0])
    assert_close(on_hits(derivative_of_order(6, lambda x: x**6), "numpy")(x), [math.factorial(6)] * 2)
    with pytest.raises(RuntimeError, match="does not require grad"):
        sj.compile(derivative_of_order(7, lambda x: x * x * x * x * x * x))(x)
    fifth = derivative_of_order(5, np.sin)
    assert_close(on_hits(lambda x: y if (y := fifth(x))[0] > 0 else -y, "numpy")(x), np.cos([0.5, 2.0]))


def sweeps_for(*sums):
    """Each sum is written as its partials, such as "xx yy"."""

    def term(partial):
        return Term(tuple(Direction(0, 1, "xyzt".index(axis)) for axis in partial))

    return plan_sweeps({operator_of(map(term, each.split())) for each in sums}).sweeps


def test_sums_collapse_only_where_that_saves_sweeps():
    assert sweeps_for("t xx yy zz") == 3 + 1
    assert sweeps_for("t xx xxxx") == 3 + 1
    assert sweeps_for("xx yy", "xx") == 2 + 2
    assert sweeps_for("xx yy", "yy zz", "xx zz") == 3 + 3


@backends
def test_a_written_out_sigmoid_keeps_finite_derivatives_far_into_its_tails(backend):
    def step(points, w):
        x, w = (each.detach().requires_grad_() for each in (points, w))
        curvature = sum(second_derivatives((1 / (1 + np.exp(-(x @ w)))).sum(1), x))
        return curvature.detach(), sj.grad(curvature.sum(), [w])[0]

    w = np.linspace(0.5, 1, 3 * WIDTH).reshape(3, WIDTH)
    x = np.linspace(-25, 25, ROWS)[:, None] + normal(ROWS, 3) / 4  # the square of exp(75) is too large for float32
    s, lengths = 1 / (1 + np.exp(-(x @ w))), (w * w).sum(0)
    second, third = s * (1 - s) * (1 - 2 * s), s * (1 - s) * (1 - 6 * s + 6 * s * s)
    compiled = on_hits(step, backend)
    curvature, by_w = compiled(sj.tensor(x.astype(np.float32)), sj.tensor(w.astype(np.float32)))
    assert modes_of(compiled.compiled)[0].startswith("forward")
    np.testing.assert_allclose(curvature.numpy(), second @ lengths, atol=1e-4)
    np.testing.assert_allclose(by_w.numpy(), x.T @ third * lengths + 2 * w * second.sum(0), atol=1e-3)


@pytest.mark.parametrize(("before", "after"), [(1e30, 1e-25), (1e-30, 1e25)])
def test_constants_whose_product_does_not_fit_the_dtype_still_scale_a_derivative(before, after):
    def fn(params, x):
        return (laplacian_by_tape(params, x, lambda *given: network(*given) * before) * after * after).detach()

    compiled, x = on_hits(fn, "numpy"), normal(ROWS, 3)
    found = compiled([p.astype(np.float32) for p in weights()], sj.tensor(x.astype(np.float32)))
    assert modes_of(compiled.compiled)[0].startswith("forward")
    unscaled = found.numpy().astype(float) / (before * after * after)
    np.testing.assert_allclose(unscaled, exact_second_derivatives(weights(), x).sum(1), atol=1e-4)


def test_chunks_of_rows_run_one_after_another_so_that_they_bound_the_memory():
    def fn(params, x):
        return sj.func.vmap(sj.func.laplacian(lambda point: network(params, point)), chunk_size=120)(x)

    compiled, x = on_hits(fn, "numpy"), sj.tensor(normal(ROWS, 3))
    assert_close(compiled(weights(), x), exact_second_derivatives(weights(), x).sum(1))
    assert all(mode.startswith("forward") for mode in modes_of(compiled.compiled))
    rows = re.findall(rf"\[(120|80), {WIDTH}\] = matmul", str(compiled.compiled.graph_for(weights(), x)))
    assert [size for size, _ in groupby(rows)] == ["120", "80"]


def test_chunks_of_a_jacobian_run_one_after_another_beside_forward_sweeps():
    def fn(params, x):
        def residuals(first):
            return laplacian_by_tape([first, *params[1:]], x).reshape(20, -1).sum(1)

        return sj.func.jacobian(residuals, chunk_size=13)(params[0])

    compiled, x = on_hits(fn, "numpy"), sj.tensor(normal(ROWS, 3))
    assert_close(compiled(weights(), x), fn(weights(), x))
    assert modes_of(compiled.compiled)[0].startswith("forward")
    passes = re.findall(rf"\[(13|7), {ROWS}, {WIDTH}\] = ", str(compiled.compiled.graph_for(weights(), x)))
    assert [size for size, _ in groupby(passes)] == ["13", "7"]
