"""Every real ufunc, its keywords and its methods, and the other elementwise functions, against NumPy."""

import itertools

import numpy as np
import pytest
from harness import all_modes, array, assert_close, assert_same, leaf, normal, on_hits

import stagejit as sj
from stagejit.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = {x.__name__: x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature and x is not np.isnat}
DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f4", "f8")]
# No primitive's generated tests cover these, or not their edge cases.
COMPOSED = (
    "bitwise_count conjugate divmod float_power fmax fmin frexp gcd heaviside isfinite isinf isnan lcm ldexp "
    "left_shift logaddexp2 modf nextafter reciprocal right_shift signbit spacing"
)
EXACT = (np.frexp, np.ldexp, np.modf, np.nextafter, np.spacing, np.copysign, np.fmod)


def samples(dtype):
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 3 * info.smallest_subnormal, info.tiny, 0.3, 1, 2.5, 7, info.max, np.inf, np.nan]
        return np.array([*sizes, *(-size for size in sizes)], dtype)
    numbers = np.array([0, 1, -1, 2, -6, 7, 8, 31, 32, 63, 64, -150, 277, -1075, -1023, 2097, -2097]).astype(dtype)
    return (
        numbers
        if dtype.kind == "b"
        else np.append(numbers, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    )


def grids(*dtypes):
    return [x.ravel() for x in np.meshgrid(*map(samples, dtypes))]


def several(results):
    return results if isinstance(results, tuple) else (results,)


def accepted(ufunc, pairs):
    """The operands that NumPy takes with a result of a supported dtype, and that result."""
    for dtypes in dict.fromkeys(each[: ufunc.nin] for each in pairs):
        operands = grids(*dtypes)
        if ufunc is np.power and operands[1].dtype.kind == "i":
            operands[1] = np.maximum(operands[1], 0)
        try:
            results = several(ufunc(*operands))
        except TypeError:
            continue
        if results[0].dtype != np.float16:
            yield operands, results


def assert_matches(ufunc, actual, expected):
    for result, wanted in zip(several(actual), expected, strict=True):
        assert_same(result, wanted)
        if ufunc in EXACT:
            np.testing.assert_array_equal(array(result), wanted)
            np.testing.assert_array_equal(np.signbit(array(result))[wanted == 0], np.signbit(wanted)[wanted == 0])


@pytest.mark.parametrize("ufunc", UFUNCS.values(), ids=UFUNCS)
def test_every_ufunc_has_numpys_dtypes_and_special_values(ufunc):
    cases = list(accepted(ufunc, itertools.product(DTYPES, DTYPES)))
    assert cases
    for operands, expected in cases:
        assert_matches(ufunc, ufunc(*map(sj.tensor, operands)), expected)


@pytest.mark.parametrize("name", COMPOSED.split())
def test_compiled_ufuncs_match_numpy(name):
    ufunc, pairs = UFUNCS[name], ["fi", "dl"] if name == "ldexp" else ["bb", "ll", "LL", "ff", "dd"]
    operands, expected = zip(*accepted(ufunc, [tuple(map(np.dtype, pair)) for pair in pairs]))
    for actual, wanted in zip(on_hits(lambda lists: [ufunc(*x) for x in lists], "cpu")(operands), expected):
        assert_matches(ufunc, actual, wanted)


def test_gcd_takes_enough_steps_for_its_worst_cases():
    pairs = []
    for factor in (1, 2):  # Fibonacci's numbers and Pell's
        x, y = 1, 1
        while y < 2**64:
            pairs += [(x, y), (y, x)]
            x, y = y, factor * y + x
    x, y = np.array(pairs, np.uint64).T
    assert_same(on_hits(lambda x, y: np.gcd(x, y), "cpu")(x, y), np.gcd(x, y))


@pytest.mark.parametrize("ufunc", [x for x in UFUNCS.values() if x.nin == 2], ids=lambda x: x.__name__)
def test_python_numbers_are_weak(ufunc):
    for x, number in itertools.product([np.array([1, 2, 5], code) for code in ("f4", "i2")], [2, 0.5]):
        for order in (1, -1):
            try:
                expected = ufunc(*[x, number][::order])
            except TypeError:
                with pytest.raises(TypeError):
                    ufunc(*[sj.tensor(x), number][::order])
            else:
                if several(expected)[0].dtype != np.float16:
                    assert_same(ufunc(*[sj.tensor(x), number][::order]), expected)


X, Y = normal(3, 4) * 20, normal(4)
ODD = np.array([np.nan, np.inf, -np.inf, 1.5, -0.0, -2.5])
CALLS = {
    "clip": lambda x, y: [np.clip(x, -1, y), x.clip(max=2), np.clip(x, 0, 1, out=x.copy())],
    "sinc": lambda x, y: [np.sinc(x), np.sinc(y.astype(np.float32)), np.sinc(x.astype(int))],
    "round": lambda x, y: [np.round(x), x.round(2), np.around(x, -1), np.round(x.astype("i2"), -1), np.fix(x)],
    "nan_to_num": lambda x, y: [np.nan_to_num(y[0] * ODD), np.nan_to_num(y[0] * ODD, nan=2, posinf=3, neginf=-4)],
    "infinities": lambda x, y: [np.isposinf(y[0] * ODD), np.isneginf(y[0] * ODD), np.isposinf(x.astype(int))],
    "parts": lambda x, y: [x.real, x.imag, x.conj(), np.isreal(x), np.iscomplex(x), np.iscomplexobj(x)],
    "select": lambda x, y: [np.select([x > 5, y < 0], [x, y], 7), np.select([x > 0], [1], 2.5)],
    "isclose": lambda x, y: [
        np.isclose(x, x + 1e-4),
        np.isclose(ODD, y[0] * 0 + ODD[:, None], equal_nan=True),
        np.isclose(x.astype("i1"), [1, 2, -120, 4], atol=20),
        np.isclose(3, x, 0.5),
        np.allclose(x, x + 1e-9),
        np.allclose(x, y),
    ],
    "array_equal": lambda x, y: [np.array_equal(x, X), np.array_equal(x, y), np.array_equal(y[0] * 0 + ODD, ODD, True)],
    "shifts": lambda x, y: [x.astype(int) << 2, 1000 >> abs(y).astype(int)],
    "out": lambda x, y: [
        np.sin(y, out=x.copy()),
        np.divmod(x, y, out=(x.copy(), None)),
        np.modf(x, x.copy(), x.astype(np.float32)),
        np.add(X, 1, out=x.copy()),
        np.add(x, y, out=x.astype(int), casting="unsafe"),
    ],
    "dtype": lambda x, y: [
        np.add(x, y, dtype=np.float32),
        np.multiply(x.astype("i1"), 100, dtype=int),
        np.sqrt(abs(x).astype("u1"), dtype=float),
        np.add(x, 2.5, dtype=int, casting="unsafe"),
        np.less(x, y, dtype=bool),
        np.ldexp(x.astype(np.float32), 3, dtype=float),
    ],
    "where": lambda x, y: [
        np.divide(x, y, out=np.zeros_like(x), where=y > 0),
        np.log(y, out=x.copy(), where=Y > 0),
        np.add(1.0, 2, out=x.copy(), where=x > 0),
        np.power(x.astype(int), [2, -1, 1, -3], out=x.copy(), where=[True, False, True, False]),
    ],
    "outer": lambda x, y: [np.subtract.outer(x, y), np.multiply.outer(2, y), np.less.outer([0, 1], x)],
    "reduce": lambda x, y: [
        np.logaddexp.reduce(x),
        np.logaddexp.reduce(x[:0]),
        np.logaddexp2.reduce(x, 1, keepdims=True),
        np.logical_and.reduce(x > -20, None),
        np.logical_or.reduce(x > 20),
        np.logical_xor.reduce(x > 0, axis=1),
        np.fmax.reduce(np.sqrt(x), 1),
        np.fmin.reduce(np.sqrt(x) + np.sqrt(y)),
        np.add.reduce(x, out=y.copy()),
        np.hypot.reduce(x, None),
        np.hypot.reduce(x[:1], keepdims=True),
        np.lcm.reduce(x.astype("i2"), -1),
        np.bitwise_and.reduce(x.astype("u1")[:0]),
        np.bitwise_xor.reduce(x.astype(int), (1, 0)),
    ],
}


@all_modes
@pytest.mark.parametrize("fn", CALLS.values(), ids=CALLS)
def test_calls_match_numpy(fn, jit):
    assert_same(jit(fn)(leaf(X), leaf(Y)), fn(X, Y))


@all_modes
def test_elements_that_where_leaves_out_put_no_nan_in_a_gradient(jit):
    x = leaf([0.0, 2.0])
    y = jit(lambda x: np.divide(1, x, out=3 * x, where=x != 0))(x)
    (slope,) = sj.grad(y.sum(), x, create_graph=True)
    assert_close(slope, [3, -0.25])
    assert_close(sj.grad(slope.sum(), x)[0], [0, 0.25])


REFUSED = {
    "casting": (TypeError, "Cannot cast", lambda x: np.add(x, x.astype(np.float32), casting="no")),
    "dtype": (TypeError, "Cannot cast", lambda x: np.add(x, x, dtype=int)),
    "out dtype": (TypeError, "Cannot cast", lambda x: np.sin(x, out=x.astype(int))),
    "out shape": (ValueError, "shape", lambda x: np.sin(x, out=x[0].copy())),
    "reduced shape": (ValueError, "shape", lambda x: np.add.reduce(x, out=x.copy())),
    "mask": (TypeError, "boolean", lambda x: np.sin(x, out=x.copy(), where=x)),
    "order": (UnsupportedError, "order", lambda x: np.sin(x, order="F")),
    "signature": (UnsupportedError, "signature", lambda x: np.sin(x, signature="d->d")),
    "initial": (UnsupportedError, "initial", lambda x: np.logaddexp.reduce(x, initial=1)),
    "method": (UnsupportedError, "add.reduceat", lambda x: np.add.reduceat(x, [0])),
    "no identity": (ValueError, "no identity", lambda x: np.lcm.reduce(x[:0].astype(int))),
    "complex comparison": (UnsupportedError, "complex", lambda x: x < 1j),
    "complex array": (UnsupportedError, "complex", lambda x: np.fmax(x, Y + 1j)),
    "complex dtype": (UnsupportedError, "complex", lambda x: np.floor(np.sqrt(x * x, dtype=complex))),
    "condition": (TypeError, "boolean", lambda x: np.select([x], [x])),
}


@pytest.mark.parametrize(("error", "message", "fn"), REFUSED.values(), ids=REFUSED)
def test_bad_calls_are_refused(error, message, fn):
    with pytest.raises(error, match=message):
        fn(leaf(X))
