"""The inlined maths functions, against mpmath and wider NumPy types."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import pytest
import scipy.special

from stagejit.backends.cpu import jit, target
from stagejit.backends.cpu.assembly import I64, PTR, Function, Ty
from stagejit.backends.cpu.vecmath import FUNCTIONS

mpmath = pytest.importorskip("mpmath")

MAX_ULP = 4
LANES = (1, 2, 4, 8, 16, 32)
BINARY = ("atan2", "pow", "hypot")
HAS_WIDER_THAN_FLOAT64 = np.finfo(np.longdouble).nmant >= 63

every_function = pytest.mark.parametrize("name", FUNCTIONS)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def build(name: str, dtype: type, lanes: int) -> Function:
    ty = Ty.of(np.dtype(dtype), lanes)
    fn = Function(PTR, PTR, PTR, I64)
    out, first, second, count = fn.parameters
    with fn.loop(0, count, lanes) as index:
        inputs = (first, second) if name in BINARY else (first,)
        result = FUNCTIONS[name](*(pointer.offset(index, ty.itemsize).load(ty) for pointer in inputs))
        assert result.ty == ty
        out.offset(index, ty.itemsize).store(result)
    return fn.finish()


def evaluate(name: str, *operands: np.ndarray, lanes: int = 8) -> np.ndarray:
    count = len(operands[0])
    padded = [np.pad(operand, (0, -count % lanes)) for operand in operands]
    out = np.empty_like(padded[0])
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3, ctypes.c_int64)
    kernel = signature(jit.load(build(name, out.dtype.type, lanes)))
    kernel(out.ctypes.data, padded[0].ctypes.data, padded[-1].ctypes.data, len(out))
    return out[:count]


def numpy_function(name: str) -> Callable[..., np.ndarray]:
    if name == "sigmoid":  # expit flushes subnormal results to zero
        return lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    if name == "erfc":  # SciPy's is hundreds of ulp out in the tail
        return lambda x: np.array([math.erfc(each) for each in x], x.dtype)
    return scipy.special.erf if name == "erf" else getattr(np, name)


def mpmath_function(name: str) -> Callable:
    renamed = {
        "exp2": lambda x: 2**x,
        "log2": lambda x: mpmath.log(x, 2),
        "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
        "pow": mpmath.power,
    }
    return renamed.get(name) or getattr(mpmath, name)


def ulp_errors(name: str, operands: list[np.ndarray], result: np.ndarray) -> np.ndarray:
    """Infinite where a NaN, an infinity or a sign is wrong."""
    info = np.finfo(result.dtype)
    has_wider = info.bits == 32 or (HAS_WIDER_THAN_FLOAT64 and name not in ("erf", "erfc"))
    wide = np.longdouble if has_wider and info.bits == 64 else np.float64
    with np.errstate(all="ignore"):
        expected = numpy_function(name)(*(operand.astype(wide) for operand in operands))
        rounded = expected.astype(result.dtype)
        ulp = np.ldexp(wide(1), np.frexp(np.maximum(abs(expected), info.tiny))[1] - 1 - info.nmant)
        errors = abs(result - expected) / ulp
    if not has_wider:
        # mpmath is slow, so it judges a sample and NumPy, which may be 2 ulp out, only screens the rest.
        errors = np.maximum(errors - 2, 0)
        with mpmath.workprec(100):
            for index in np.flatnonzero(np.isfinite(errors) & (expected != 0))[::11]:
                exact = mpmath_function(name)(*(mpmath.mpf(operand[index]) for operand in operands))
                errors[index] = abs(exact - result[index]) / ulp[index]
    errors[(result == rounded) & np.isinf(rounded)] = 0
    errors[np.isnan(errors) | (np.signbit(result) != np.signbit(rounded))] = np.inf
    errors[np.isnan(result) & np.isnan(rounded)] = 0
    return errors


def special_values(dtype: type) -> np.ndarray:
    info = np.finfo(dtype)
    sizes: list = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, info.max, np.inf, np.nan]
    sizes += [2.0**info.nmant + 1, 2.0 ** (info.nmant + 1)]  # a huge odd and a huge even integer
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def awkward_points(dtype: type) -> np.ndarray:
    """Where formulas switch, terms cancel, or results leave the normal range."""
    info = np.finfo(dtype)
    limits = np.array([info.max, info.tiny, info.smallest_subnormal], np.float64)
    points = [0.5, 1, 2, 4, 6, 0.5**0.5, 2**0.5, 1 - 0.5**0.5, 2**0.5 - 1, 2.0**20, 2.0**45]
    points += [*limits, *np.log(limits), *np.log2(limits), np.log(limits[0]) + np.log(2)]
    points += [*np.arange(1, 12) * np.log(2) / 4, *np.arange(1, 40) * np.pi / 4]
    points += [*np.round(1.5 ** np.arange(10, 80)) * np.pi / 2]
    return np.array(points, dtype)


def draw(dtype: type, rng: np.random.Generator, count: int) -> np.ndarray:
    """Every bit pattern, every moderate scale, and the neighbours of awkward points."""
    integer = f"i{np.dtype(dtype).itemsize}"
    steps = (rng.normal(size=count) * 4.0 ** rng.integers(0, 10, count)).astype(integer)
    groups: list[np.ndarray] = [
        np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype),
        (rng.choice(awkward_points(dtype), count).view(integer) + steps).view(dtype),
        (2 ** rng.uniform(-30, 50, count)).astype(dtype),
        *(rng.uniform(0, limit, count).astype(dtype) for limit in (1, 7, 160, 1100)),
    ]
    values = np.concatenate(groups)
    return np.where(rng.random(len(values)) < 0.5, values, -values)


def draw_operands(name: str, dtype: type, seed: int, count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    x, special = draw(dtype, rng, count), special_values(dtype)
    if name not in BINARY:
        return [np.concatenate([x, special])]
    pairs = [
        (x, rng.permutation(draw(dtype, rng, count))),
        [grid.ravel() for grid in np.meshgrid(special, special)],
    ]
    with np.errstate(all="ignore"):
        if name == "pow":  # results that span the whole range, and negative bases
            reach = -1.01 * np.log(float(np.finfo(dtype).smallest_subnormal))
            y = rng.uniform(-reach, reach, len(x)) / np.log(abs(x))
            pairs += [(abs(x), y), (x, np.round(y))]
        else:
            pairs.append((x, x * rng.uniform(-3, 3, len(x))))
        return [np.concatenate(side).astype(dtype) for side in zip(*pairs)]


@cache
def sample(name: str, dtype: type) -> list[np.ndarray]:
    return draw_operands(name, dtype, seed=0, count=3000)


def assert_accurate(name: str, dtype: type) -> None:
    operands = sample(name, dtype)
    result = evaluate(name, *operands)
    errors = ulp_errors(name, operands, result)
    worst = errors.argmax()
    assert errors[worst] <= MAX_ULP, f"{name}{[operand[worst] for operand in operands]} = {result[worst]!r}"


def assert_same_bits(actual: np.ndarray, expected: np.ndarray) -> None:
    """Any NaN matches any other."""
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) | np.isnan(actual), np.signbit(expected) | np.isnan(actual))


@pytest.fixture
def sse_host(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    if not target.host().is_x86:
        pytest.skip("every other processor has fused multiply-add")
    monkeypatch.setenv("STAGEJIT_CPU", "sse")
    target.host.cache_clear()
    yield
    target.host.cache_clear()


@every_dtype
@every_function
def test_accuracy(name: str, dtype: type) -> None:
    assert_accurate(name, dtype)


@every_dtype
@every_function
@pytest.mark.usefixtures("sse_host")
def test_accuracy_without_fused_multiply_add(name: str, dtype: type) -> None:
    assert_accurate(name, dtype)


@every_dtype
@every_function
def test_zeros_infinities_and_nans_are_exact(name: str, dtype: type) -> None:
    special = special_values(dtype)
    operands = [grid.ravel() for grid in np.meshgrid(special, special)] if name in BINARY else [special]
    with np.errstate(all="ignore"):
        expected = numpy_function(name)(*operands)
    exact = (expected == 0) | ~np.isfinite(expected)
    assert_same_bits(evaluate(name, *operands)[exact], expected[exact])


@every_dtype
@every_function
def test_lanes_are_independent_of_width_and_neighbours(name: str, dtype: type) -> None:
    operands = sample(name, dtype)
    expected = evaluate(name, *operands)
    for lanes in LANES:
        order = np.random.default_rng(lanes).permutation(len(expected))
        assert_same_bits(evaluate(name, *(operand[order] for operand in operands), lanes=lanes), expected[order])


@every_dtype
def test_exact_cases(dtype: type) -> None:
    info, whole = np.finfo(dtype), np.arange(1.0, 200)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    tens = range(11 if info.bits == 32 else 23)
    powers = [(b, e, b**e) for b in range(-40, 41) for e in range(54) if abs(b**e) <= 2 ** (info.nmant + 1)]
    cases: list[tuple] = [
        ("exp", [0, -0.0], [1, 1]),
        ("cos", [0, -0.0, 1e-9, np.pi], [1, 1, 1, -1]),
        ("sin", [np.pi / 2, -np.pi / 2], [1, -1]),
        ("cosh", [0], [1]),
        ("sigmoid", [0, 40, 1e30, np.inf], [0.5, 1, 1, 1]),
        ("tanh", [20, -20, 1e30, -np.inf], [1, -1, 1, -1]),
        ("erf", [6, -6, 1e30, -np.inf], [1, -1, 1, -1]),
        ("erfc", [0, -6, 30, np.inf], [1, 2, 0, 0]),
        ("expm1", [-40, -np.inf], [-1, -1]),
        ("asin", [1, -1], [np.pi / 2, -np.pi / 2]),
        ("acos", [0, -1], [np.pi / 2, np.pi]),
        ("atan", [1, np.inf], [np.pi / 4, np.pi / 2]),
        ("atan2", [0, 1, np.inf], [-0.0, 0, np.inf], [np.pi, np.pi / 2, np.pi / 4]),
        ("exp2", exponents, np.ldexp(1.0, exponents)),
        ("log2", np.ldexp(1.0, exponents), exponents),
        ("log10", [float(10**power) for power in tens], tens),
        ("cbrt", -(whole**3), -whole),
        ("hypot", 3 * whole, 4 * whole, 5 * whole),
        ("pow", whole**2, 0 * whole + 0.5, whole),
        ("pow", 0 * exponents + 2, exponents, np.ldexp(1.0, exponents)),
        ("pow", *zip(*powers)),
    ]
    for name, *columns in cases:
        arrays: list[np.ndarray] = [np.array(column, dtype) for column in columns]
        np.testing.assert_array_equal(evaluate(name, *arrays[:-1]), arrays[-1], err_msg=name)


@every_dtype
@pytest.mark.parametrize(("name", "low"), [("tanh", -1), ("erf", -1), ("sin", -1), ("cos", -1), ("sigmoid", 0)])
def test_bounded_functions_stay_in_range(name: str, low: int, dtype: type) -> None:
    peaks = np.arange(-4, 5)[:, None] * np.pi / 2 + np.linspace(-1, 1, 2001) * np.finfo(dtype).eps ** 0.5
    result = evaluate(name, np.concatenate([np.linspace(-50, 50, 100_001), peaks.ravel()]).astype(dtype))
    assert low <= result.min() and result.max() <= 1


@every_dtype
@every_function
@pytest.mark.parametrize("machine", [target.NEON, target.AVX512], ids=["neon", "avx512"])
def test_compiles_to_inline_code_for_other_processors(machine: target.Target, name: str, dtype: type) -> None:
    listing = jit.machine_code_listing(build(name, dtype, machine.lanes(np.dtype(dtype).itemsize)), machine)
    calls = re.findall(r"^\s*(?:bl|blr|callq)\s", listing, re.MULTILINE)
    may_call = name in ("sin", "cos", "tan") or (name == "pow" and not target.host().has_fma)
    assert len(calls) == may_call
