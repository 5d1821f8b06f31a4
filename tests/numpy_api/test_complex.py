"""Complex tensors: values against NumPy, and derivatives against PyTorch."""

import warnings

import numpy as np
import pytest
from array_function_cases import ALL
from expressions import each_of, function_of
from harness import assert_close, hit, normal

import stagejit as sj
from stagejit.errors import UnsupportedError


def complex_normal(*shape, seed=0):
    return np.asarray(normal(*shape, seed=seed + 20) + 1j * normal(*shape, seed=seed + 40))


def test_every_array_function_agrees_with_numpy_or_refuses():
    agreed = 0
    for expression in ALL:
        fn, arrays = function_of(expression)
        arrays = [
            np.asarray(x + 1j * normal(*x.shape, seed=9), np.result_type(x, 1j)) if x.dtype.kind == "f" else x
            for x in arrays
        ]
        if not any(x.dtype.kind == "c" for x in arrays) or "np.inf]" in expression:  # NumPy multiplies that by 0j
            continue
        with warnings.catch_warnings(action="ignore"):
            try:
                (actual,) = fn(*map(sj.tensor, arrays))
            except TypeError as error:
                assert "complex" in str(error) or isinstance(error, UnsupportedError), expression
                continue
            (expected,) = fn(*[x.copy() for x in arrays])
        np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True, err_msg=expression)
        agreed += 1
    assert agreed > 250


UNARY = """
    negative positive conjugate absolute square reciprocal sign sqrt exp exp2 expm1 log log2 log10 log1p
    sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh angle real imag
"""
PARTS = [-30, -2, -1, -0.5, -1e-3, -0.0, 0.0, 1e-3, 0.5, 1, 2, 30]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_elementwise_values_on_both_sides_of_each_cut(dtype):
    z = np.array([complex(a, b) for a in PARTS for b in PARTS], dtype)
    tolerance = 30 * np.finfo(dtype).eps
    calls = [getattr(np, name) for name in [*UNARY.split(), "rint", "isnan", "isfinite", "isreal", "logical_not"]]
    calls += [lambda z: z[:, None] / z, lambda z: z[:, None] * z, lambda z: z[:, None] == z, lambda z: np.sqrt(-1 * z)]
    calls += [lambda z, n=n: z**n for n in (0, 1, 2, 7, -3, 0.5, 1.5, 0.25 + 0.5j)]
    calls += [
        lambda z: 1.25**z,
        lambda z: z[:, None] ** np.arange(-2, 4, dtype=np.int8),
        lambda z: z / 3,
        lambda z: 1j - z,
    ]
    for number, call in enumerate(calls):
        with np.errstate(all="ignore"):
            actual, expected = call(sj.tensor(z)).numpy(), call(z)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), number
        is_finite = np.isfinite(expected)
        assert not np.isfinite(actual[~is_finite]).any(), number
        np.testing.assert_allclose(actual[is_finite], expected[is_finite], tolerance, tolerance, err_msg=str(number))


def test_real_tensors_are_promoted_as_in_numpy():
    for dtype in (bool, np.int8, np.int64, np.float32, np.float64):
        x = np.array([1, 0, 3], dtype)
        for other in (2j, np.complex64(1 + 2j), np.complex128(3j), np.array([1j, 2, 3], np.complex64), [1j, 2, 3]):
            for call in (np.multiply, lambda x, y: x - y, lambda x, y: y + x, lambda x, y: np.where(x > 0, x, y)):
                np.testing.assert_array_equal(call(sj.tensor(x), other), call(x, other), strict=True)


# `z` and `w` are complex matrices, `x` is a real one, and `xp` is NumPy or PyTorch.
DIFFERENTIATED = """
z * w; z / w; x / z; z / x; z + x; 2j - x; z**3; z**-2; z**w; z**0.5; 1.5**z; xp.exp(1j * x); abs(z) ** 2
z @ w; x @ z; xp.vdot(z[0], w[1]); xp.outer(z[0], x[1]); xp.einsum('ij,jk,kl->il', z, x, w); xp.kron(z[:2], w[:1])
z.sum(0); z.mean(); z.prod(1); z.cumsum(0); z.cumprod(1); xp.where(x > 0, z, w); z[[0, 0, 2], 1:]; z.T.reshape(-1)
xp.concatenate([z, x]); xp.stack([z.real, w.imag]); xp.trace(z); xp.linalg.solve(z, w); xp.linalg.solve(x, w[0])
xp.linalg.inv(z); xp.linalg.det(z); xp.linalg.slogdet(z)[0]; xp.linalg.slogdet(z)[1]; xp.linalg.norm(z)
xp.linalg.norm(z[0], 1); xp.linalg.cholesky(z @ z.conj().T); xp.linalg.matrix_power(z, -2); written(z * 1, x, w)
xp.linalg.eigvalsh(z + z.conj().T); spectral(xp, z + z.conj().T); abs(xp.linalg.eigh(z + z.conj().T)[1])
xp.fft.fft(z); xp.fft.ifft(x, 5, 0); xp.fft.rfft(x); xp.fft.rfft(x, 4); xp.fft.irfft(z); xp.fft.irfft(z, 5)
xp.fft.hfft(z); xp.fft.ihfft(x); xp.fft.fft2(z, norm='ortho'); xp.fft.irfft2(xp.fft.rfft2(x) * z[:, :2], (3, 3))
"""


def written(target, x, w):
    target[0] = x[1]
    target[1:, ::2] *= w[:2, :2]
    target.imag[2] = x[0]
    return target


def spectral(xp, matrix):
    values, vectors = xp.linalg.eigh(matrix)
    return (vectors * xp.exp(1j * values)) @ vectors.conj().T


def three_orders(outputs, inputs, grad, constant):
    """The gradients of a real number that depends on all outputs, those of one that depends on these, and so on."""
    found = []
    for order in range(3):
        weights = [constant(complex_normal(*y.shape, seed=order + at)) for at, y in enumerate(outputs)]
        loss = sum(((y + 0.1 * y * y) * weight).real.sum() for y, weight in zip(outputs, weights))
        outputs = grad(loss, inputs, create_graph=True, allow_unused=True)
        found += [None if y is None else np.array(y.detach().tolist()) for y in outputs]
        outputs = [y for y in outputs if y is not None]
    return found


def assert_three_orders_match_pytorch(expressions, arrays, compiles):
    torch = pytest.importorskip("torch")
    names = {"written": written, "spectral": spectral}
    ours, theirs = (eval(f"lambda z, w, x: [{', '.join(expressions)}]", {"xp": xp, **names}) for xp in (np, torch))
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    mixed = [*inputs[:2], inputs[2]]
    values = theirs(*mixed)
    expected = three_orders(values, inputs, torch.autograd.grad, torch.tensor)
    inputs = [sj.tensor(x, requires_grad=True) for x in arrays]
    if compiles:
        (ours := sj.compile(ours, backend=compiles))(*inputs)
    with hit(ours) if compiles else warnings.catch_warnings():
        outputs = ours(*inputs)
    for actual, value in zip(outputs, values):
        assert_close(actual, np.array(value.tolist()), 1e-10)
    for actual, wanted in zip(three_orders(outputs, inputs, sj.grad, np.asarray), expected):
        assert (actual is None) == (wanted is None)
        if wanted is not None:
            assert actual.dtype == wanted.dtype
            np.testing.assert_allclose(actual, wanted, 0, 1e-9 * (1 + abs(wanted).max()))


ARRAYS = [complex_normal(3, 3), complex_normal(3, 3, seed=1), normal(3, 3)]
# PyTorch doesn't promote the operands of a product, and its `sign` of a complex number has another name.
EXPRESSIONS = [
    *(
        x.replace("x @", "(x + 0j) @").replace(", x, w)", ", x + 0j, w)", "einsum" in x)
        for x in each_of(DIFFERENTIATED)
    ),
    *(f"xp.{name}(z)" for name in UNARY.replace("conjugate", "conj").replace(" sign", "").split()),
]
EXPRESSIONS = [x.replace("solve(x,", "solve(x + 0j,") for x in EXPRESSIONS]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_three_orders_match_pytorch(expression):
    assert_three_orders_match_pytorch([expression], ARRAYS, None)


def test_three_orders_on_the_axes():
    """There a formula that took an absolute value of a part would have a kink."""
    z = np.array([0.5, 0.25j, -0.5j, 0.75, 2j + 1e-300])[:4]
    names = ["sqrt", "log", "tanh", "tan", "arcsin", "arccos", "arctan", "arcsinh", "arctanh", "reciprocal", "abs"]
    assert_three_orders_match_pytorch([f"xp.{name}(z)" for name in names], [z, z, z.real], None)


@pytest.mark.parametrize(("backend", "step"), [("numpy", 13), ("cpu", 1000)])
def test_compiled_three_orders_match_pytorch(backend, step):
    chosen = [*EXPRESSIONS[::step], "xp.fft.irfft(xp.fft.rfft(x) * z[:, :2], 3)", "xp.fft.ifft(w)"]
    assert_three_orders_match_pytorch(chosen, ARRAYS, backend)


def test_gradients_at_zero():
    z = sj.tensor([0j], requires_grad=True)
    for function in (abs, np.angle, np.sign, np.linalg.norm, np.std, lambda z: abs(z) ** 2, lambda z: z**3):
        assert sj.grad(function(z).real.sum(), [z])[0].item() == 0
    (slope,) = sj.grad((z * z.conj()).real.sum(), [z], create_graph=True)
    assert sj.grad(slope.imag.sum(), [z])[0].item() == 2j


@pytest.mark.parametrize("spectrum", [[1, 2, 3, 4], [1, 1, 1, 2], [0, 0, 0, 0], [1, 1 + 1e-14, 1 + 1e-9, 5]])
def test_eigenvectors_are_orthonormal_even_for_repeated_eigenvalues(spectrum):
    bases = np.stack([np.eye(4), np.linalg.qr(complex_normal(4, 4))[0]])
    matrices = bases * spectrum @ bases.mT.conj()
    values, vectors = np.linalg.eigh(sj.tensor(np.triu(matrices)), "U")
    assert_close(values, [spectrum] * 2)
    assert_close(vectors.mT.conj() @ vectors, [np.eye(4)] * 2)
    assert_close(matrices @ vectors, vectors * values[:, None])


def test_determinant_of_singular_matrices():
    a = sj.tensor([[[1j, 2], [2j, 4]], [[0, 1j], [0, 2]]], requires_grad=True)
    determinants = np.linalg.det(a)
    assert determinants.tolist() == [0, 0]
    (gradient,) = sj.grad(determinants.real.sum(), [a])
    assert_close(gradient[0], np.conj([[4, -2j], [-2, 1j]]))
    assert np.isnan(gradient[1]).any()  # after a column of zeros it is NaN, and never a wrong number


REFUSED = """
z < 1; np.maximum(z, 0); z.max(); np.sort(z); z // 2; np.floor(z); z.astype(float); float(z[0]); x.__setitem__(0, z[0])
x.__setitem__(0, 1j); x.__iadd__(z); np.add(z, 1, out=x); sj.tensor(z, float); sj.special.softmax(z)
sj.special.erf(z.requires_grad_())
np.fft.rfft(z); np.median(z); x[z]; np.clip(x, 0, 1j); np.insert(x, 0, 1j); z.sum(dtype=float); np.arctan2(x, 1j)
sj.tensor(np.ones(2, np.clongdouble)) if np.finfo(np.longdouble).bits > 64 else z < 1
sj.func.hessian(np.linalg.norm)(z)
"""


@pytest.mark.parametrize("expression", each_of(REFUSED))
def test_no_imaginary_part_is_dropped(expression):
    with pytest.raises((TypeError, IndexError), match=r"complex|valid indices"):
        eval(expression, {"np": np, "sj": sj, "z": sj.tensor([1j, 2]), "x": sj.tensor([1.0, 2])})


def test_a_subclass_of_tensor_is_not_taken_for_a_complex_one():
    class Marked(sj.Tensor):
        pass

    x = Marked([1.0, 2])
    x += 1
    assert (np.square(x).reshape(2, 1) * x[0]).tolist() == [[8], [18]]
