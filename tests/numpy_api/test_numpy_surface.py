"""NumPy's functions on tensors, against NumPy itself on ndarrays."""

import itertools
import operator

import numpy as np
import pytest
from expressions import ARRAYS, each_of, function_of, smooth
from harness import (
    all_modes,
    as_tensors,
    assert_gradients_match_differences,
    assert_same,
    assert_towers_close,
    gradient_tower,
    normal,
    on_hits,
)

import stagejit as sj
from stagejit.eager.tensor import IMPLEMENTATIONS
from stagejit.errors import UnsupportedError
from stagejit.ir.types import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Each line is a group of expressions over the names above. A group compiles as one function.
EXPRESSIONS = """
m + v; v - m; 2 - m; m * s; 1 / m; m / v; -m; +m; abs(m); m // 0.3; m % 0.3; 2.0 % m; divmod(m, v)[1]; divmod(2, m)[1]
np.divmod(m, v)[0]; np.divmod(n, 3)[1]
m ** 2; m ** 0; m ** -1; m ** -2; m ** -3; m ** 7; abs(m) ** 0.5; abs(m) ** v; 2 ** m; m ** np.array(3)
n ** 2; n ** 0.5; n ** 2.0; 2 ** abs(i); np.power(b, 2); n ** True; n ** np.int64(3); b ** 0.5
n // 2; n % -3; n / 2; -n; abs(n); ~n; n & 6; 3 | n; n ^ i; ~b; b & b[0]; b + b[0]; b * b[0]; abs(b); b / 2
m < v; m <= 0; 0 > m; m >= v; m == m[0]; m != s; n < 1000; n == -1000; u > -1; n < 2.5; b == 1; b < b[0]
u < i; i <= u; u == i; u != i; i > u; u >= 2**63 + 1; i < 2**70; u == 2**63; n > -2**70; b < 2**40
np.square(m); np.reciprocal(m); np.fabs(m); np.sign(m); np.deg2rad(m); np.degrees(f); np.hypot(m, v)
np.isnan(m / (m > 0) * 0); np.isinf(1 / (n * 1.0)); np.isfinite(1 / n); np.isnan(n); np.isinf(n); np.isfinite(b)
np.logical_and(m, b); np.logical_or(n, 0); np.logical_xor(b, n); np.logical_not(n); np.floor(n); np.ceil(b)
special.expit(m); special.erf(f); special.expit(i); np.arctan2(m, 2); np.logaddexp(0, m); np.sqrt(abs(i))
np.where(b, m, v); np.where(m, 1, 2.0); np.where(b, f, 0); np.where(b, n, 1); np.maximum(m, 0); np.minimum(v, m)
np.clip(m, -0.5, 0.5); m.clip(max=0.1); np.clip(m, v, None); np.clip(n, 0, 2.5); np.clip(m, 1, -1); np.clip(0.1, v, 1)
np.clip(n, -1000, 1000); np.clip(n, -1000, 3); np.clip(u, -1, 5); np.clip(m, np.nan, 1); np.clip(m, [0, 1, 0, -1], 2)
x.sum(); x.sum(1); x.sum((0, -1), keepdims=True); x.sum(()); s.sum(); e.sum(0); e.sum(1); np.add.reduce(x); s.sum(0)
n.sum(); b.sum(0); u.sum(); n.sum(dtype=np.int8); f.sum(dtype=float); n.prod(1); np.sum(a=m, axis=0)
m.prod(); x.prod((0, 2)); e.prod(0); np.multiply.reduce(m, axis=1); np.maximum.reduce(m); np.minimum.reduce(m, 1)
x.max(); x.min(1); np.amax(x, (1, 2), keepdims=True); n.max(0); b.max(); u.min(); s.max(); e.max(1)
x.mean(); x.mean(-1); n.mean(0); b.mean(); f.mean(1, keepdims=True); n.mean(dtype=np.float32); s.mean()
x.var(); x.std(1); m.var(0, ddof=1); n.std(); f.var(1, keepdims=True); b.var()
b.any(); b.all(0); m.any(1); n.all(1, keepdims=True); e.any(); e.all(0)
x.argmax(); x.argmin(1); n.argmax(-1, keepdims=True); b.argmax(0); np.argmax(m / (m > 0) * 0); s.argmax()
m @ v; v @ m.T; v @ v; m @ m.T; x @ m.T; x @ v; m.T @ x; v[:3] @ x; x[:, None] @ x.mT; e @ m; e.T @ e
n @ n.T; b @ b.T; n @ v; f @ f.T; f @ n.T; m @ [1, 2, 3, 4]; np.ones((2, 3)) @ m
np.dot(m, v); m.dot(m.T); np.dot(m, 2); np.dot(f, 2.0); np.dot(s, v); np.outer(v, m); np.outer([1, 2], v)
np.dot(v, x.mT); np.dot(x, m.T)
x.reshape(6, 4); x.reshape((-1, 2)); x.T.reshape(-1); s.reshape(1, 1); v[:1].reshape(()); e.reshape(3, 0, 5)
x.ravel(); x.T.flatten(); x.transpose(1, 0, 2); x.transpose((2, 0, 1)); x.mT; x.swapaxes(0, -1); s.T; v.transpose(0)
np.moveaxis(x, 0, -1); np.moveaxis(x, [0, 1], [2, 0]); np.expand_dims(m, (0, -1)); x[:1, :, :1].squeeze(); np.flip(s)
np.broadcast_to(v, (2, 3, 4)); np.broadcast_to(s, 3); np.flip(x); np.flip(x, 1); x[:1].squeeze(0)
np.split(x, 2, -1)[1]; np.split(v, [1, 1, 9])[2]; np.array_split(v, 3)[0]; np.split(v, [3, 1])[2]; np.split(e, 2)[0]
np.concatenate([m, n, f]); np.concatenate((m, m), -1); np.concatenate([m, v], None); np.concatenate([e.T, m], 1)
np.concatenate(x); np.concatenate([v, [1, 2]]); np.stack([v, v * 2], 1); np.stack([s, 1.0]); np.stack(m, -1)
np.hstack([v, s]); np.hstack([m, m]); np.vstack([m, v]); np.column_stack([v, m.T]); np.column_stack([s, s])
np.take(m, [0, 5]); m.take(i, 1); np.take(m, 1, 0); np.take(v, i.reshape(2, 2)); np.take(v, [True, False])
np.take(v, []); np.take(m, [[0], [-1]], -1)
m.copy(); np.copy(m); m.astype(np.float32); m.astype(int); m.astype(bool); n.astype(float); n.astype(np.uint8)
np.zeros_like(m); np.ones_like(n); np.full_like(m, 2); np.full_like(n, 2.5); np.full_like(m, v); np.full_like(m, s)
np.zeros_like(m, dtype=bool); np.ones_like(m, shape=(2,)); np.zeros_like(a=f); np.full_like(u, 2**64 - 1)
"""

# NumPy refuses each of these.
ERRORS = """
m + v[:3]; m @ m; s @ v; x @ x; np.dot(m, m); x.reshape(5, -1); x.reshape(-1, -1); e.reshape(0, -1); x.reshape(2.0, 12)
x.sum(3); x.sum((0, 0)); e.max(); e.min(0); e.argmax(); x.argmax(3); x.transpose(0, 1); x.transpose(0, 0, 1); v.mT
m.squeeze(0); np.expand_dims(v, 3); np.moveaxis(x, [0, 1], 0); np.broadcast_to(m, (4,)); np.broadcast_to(v, (-1, 4))
np.split(v, 3); np.array_split(v, 0); np.split(v, np.array(3)); np.concatenate([m, v]); np.concatenate([s, s])
np.concatenate([m, m.T]); np.stack([m, v]); np.stack([v, v], 2); np.take(v, [4]); np.take(v, v)
n + 1000; u + -1; n ** -1; i ** i; -b; b - b; ~m; m & m; np.sign(b); len(s); list(s); m + None; m < "a"
np.broadcast_to(s, -1); np.full_like(n, 1000); np.zeros_like(s, shape=-1)
"""

if np.lib.NumpyVersion(np.__version__) >= "2.2.0":  # before it, a shortcut for squares ignored the exponent's dtype
    EXPRESSIONS += "f ** np.float64(2)\n"

UFUNCS = [x for x in IMPLEMENTATIONS if isinstance(x, np.ufunc) and x.signature is None and x.nout == 1]
SORTED_DTYPES = sorted(DTYPES, key=str)


@pytest.mark.parametrize("expression", each_of(EXPRESSIONS))
def test_eager_value_matches_numpy(expression):
    fn, arrays = function_of(expression)
    (result,) = fn(*as_tensors(arrays))
    assert isinstance(result, sj.Tensor)
    assert_same(result, fn(*arrays)[0])


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("expressions", EXPRESSIONS.strip().splitlines(), ids=lambda line: line.split(";")[0])
def test_compiled_values_match_numpy(expressions, backend):
    fn, arrays = function_of(expressions)
    assert_same(on_hits(fn, backend)(*arrays), fn(*arrays))


@pytest.mark.parametrize(
    "expressions", list(filter(None, map(smooth, EXPRESSIONS.strip().splitlines()))), ids=lambda x: x.split(";")[0]
)
def test_gradients_match_finite_differences_and_compile(expressions):
    fn, arrays = function_of(expressions)
    assert_gradients_match_differences(fn, arrays, order=2)
    expected = gradient_tower(fn, as_tensors(arrays), 2)
    assert_towers_close(gradient_tower(on_hits(fn, "numpy"), as_tensors(arrays), 2), expected)
    assert_towers_close(gradient_tower(on_hits(fn, "cpu"), as_tensors(arrays), 1), expected[:1])


@all_modes
@pytest.mark.parametrize("expression", each_of(ERRORS))
def test_errors_are_of_numpys_class(expression, jit):
    fn, arrays = function_of(expression)
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)) as expected:
        fn(*arrays)
    builtin = next(kind for kind in expected.type.__mro__ if kind.__module__ == "builtins")
    with pytest.raises(builtin):
        jit(fn)(*as_tensors(arrays))


def check_ufunc(ufunc, operands):
    tensors = [sj.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        expected = ufunc(*operands)
    except TypeError:
        with pytest.raises(TypeError):
            ufunc(*tensors)
        return
    if expected.dtype in DTYPES:
        assert_same(ufunc(*tensors), expected)
    else:
        with pytest.raises(UnsupportedError, match=ufunc.__name__):
            ufunc(*tensors)


# The rest of SciPy's ufuncs share a few wrappers, whose dtypes `tests/scipy_api/` checks at less cost.
PROMOTING = [x for x in UFUNCS if x is getattr(np, x.__name__, None) or any(x is y for y in vars(sj.special).values())]


@pytest.mark.parametrize("ufunc", PROMOTING, ids=lambda x: x.__name__)
def test_ufunc_promotes_as_numpy_does(ufunc):
    arrays = [np.array([0, 1, 3]).astype(dtype) for dtype in SORTED_DTYPES]
    if ufunc.nin == 1:
        calls = [(x,) for x in arrays]
    else:
        numbers = [True, 2, 2.5, np.float32(2), np.int16(2)]
        calls = [*itertools.product(arrays, arrays + numbers), *itertools.product(numbers, arrays)]
    for operands in calls:
        check_ufunc(ufunc, operands)


@all_modes
def test_casts_between_all_dtypes(jit):
    arrays = [np.array([0, 1, 2.75, 100]).astype(dtype) for dtype in SORTED_DTYPES]

    def fn(arrays):
        return [x.astype(dtype) for x in arrays for dtype in SORTED_DTYPES]

    assert_same(jit(fn)(list(map(sj.tensor, arrays))), fn(arrays))


@all_modes
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"])
def test_in_place_operator_keeps_the_tensor_and_its_dtype(name, jit):
    update = getattr(operator, f"i{name}")
    start, other = np.abs(normal(3, 3)).astype(np.float32), normal(3, 3, seed=1)
    target = sj.tensor(start)
    assert jit(update)(target, sj.tensor(other)) is target
    assert_same(target, update(start, other))


@all_modes
@pytest.mark.parametrize(
    ("target", "other", "error"),
    [(np.arange(3), 0.5, TypeError), (np.ones(3), np.ones((2, 3)), ValueError), (np.ones(3, bool), 1, TypeError)],
)
def test_in_place_operator_refuses_to_change_the_type(target, other, error, jit):
    with pytest.raises(error):
        operator.iadd(target.copy(), other)
    tensor = sj.tensor(target)
    with pytest.raises(error):
        jit(operator.iadd)(tensor, other)
    assert_same(tensor, target)


@all_modes
def test_ufunc_writes_to_out(jit):
    def fn(x):
        out = np.zeros_like(x, shape=(2, 4))
        np.multiply(x, 2, out=out)
        return out

    assert_same(jit(fn)(sj.tensor(ARRAYS["v"])), fn(ARRAYS["v"]))


@all_modes
@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("np.packbits(i > 0)", "numpy.packbits"),
        ("special.struve(0, v)", "struve"),
        ("np.subtract.reduceat(v, [0])", "subtract.reduceat"),
        ("m.reshape(4, 3, order='A')", "order"),
        ("m.ravel('K')", "order"),
        ("np.pad(v, 1, 'median')", "mode"),
        ("np.pad(v, 1, 'mean', stat_length=2)", "stat_length"),
        ("np.pad(v, 9, 'reflect', reflect_type='odd')", "reflect_type"),
        ("np.einsum('ij', m, order='F')", "order"),
        ("np.nanmax(v, initial=1)", "initial"),
        ("np.add.at(i * 1, [0], 0.5)", "add.at"),
    ],
)
def test_what_is_not_covered_raises_and_names_itself(expression, name, jit):
    fn, arrays = function_of(expression)
    with pytest.raises(UnsupportedError, match=name):
        jit(fn)(*as_tensors(arrays))


def test_attributes_and_conversions_match_ndarray():
    data = ARRAYS["f"]
    tensor = sj.tensor(data)
    for name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes"):
        assert getattr(tensor, name) == getattr(data, name)
    assert (len(tensor), tensor.tolist(), np.size(tensor, 1)) == (3, data.tolist(), 4)
    assert (np.shape(tensor), np.ndim(tensor), np.result_type(tensor, 1.0)) == ((3, 4), 2, np.float32)
    assert_same(list(tensor), list(data))
    assert (float(sj.tensor(2.5)), int(sj.tensor(2.5)), bool(sj.tensor(0)), "abc"[sj.tensor(1)]) == (2.5, 2, False, "b")
    with pytest.raises(ValueError, match="ambiguous"):
        bool(tensor)
