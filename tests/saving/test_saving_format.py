"""The format's contract, and files that break it."""

import dataclasses
import hashlib
import io
import json
import struct
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, leaf
from primitive_cases import applying, evaluated

import stagejit as sj
from stagejit.ir.primitive import PRIMITIVES, Family
from stagejit.saving.vocabulary import FILE_NAMES, FUNCTIONS, USAGES
from stagejit.tracing.records import Traced

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, hypothesis.strategies

GOOD = (Path(__file__).parents[1] / "fixtures" / "version1.sj").read_bytes()
TEXT_END = 28 + int.from_bytes(GOOD[12:20], "little")
TEXT, DATA = GOOD[28:TEXT_END], GOOD[TEXT_END:-32]
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def packed(text, data=DATA):
    """Follows docs/saving.md, and shares no code with the writer."""
    body = b"\x89SJIT\r\n\x1a" + struct.pack("<IQQ", 1, len(text), len(data)) + text + data
    return body + hashlib.sha256(body).digest()


def load(content, **options):
    return sj.load(io.BytesIO(content), **options)


def changed(path, value):
    description = json.loads(TEXT)
    reduce(getitem, path[:-1], description)[path[-1]] = value
    return packed(json.dumps(description).encode())


def with_node(name, attrs, operands=(0,), dtype="float64", shape=(4,), **fields):
    """A file whose function applies one node to its argument."""
    trace = {
        **{key: [] for key in json.loads(TEXT)["traces"][0]},
        "arguments": ["tuple", [["tuple", [["array", "ndarray"]]], ["dict", []]]],
        "graph": {"inputs": [[dtype, shape]], "nodes": [[name, attrs, operands, ""]], "outputs": [1]},
        "sources": [["operand", [0, False]]],
        "results": ["output", 0],
        **{"grad_enabled": True, "runs_backward": False, "sameness": None, **fields},
    }
    description = {"nderivs": 1, "optimize": True, "backend": "cpu", "arrays": [], "tensors": [], "traces": [trace]}
    return packed(json.dumps(description).encode(), b"")


def test_the_names_of_version_1():
    primitives = {
        (1,): "abs acos acosh asin asinh atan atanh cbrt ceil copy cos cosh erf exp exp2 expm1 floor log log10 log1p "
        "log2 neg not rint sigmoid sign sin sinh softplus_slope sqrt stop_gradient tan tanh trunc bitcast erfc gammaln "
        "erfinv erfcinv "
        "argsort cholesky cofactor cumprod cumsum det eigh eigh_upper eigvalsh slogdet "
        "finite svdvals eig lu pivot_order expm sqrtm "
        "eigh_pair eigh_upper_pair slogdet_pair rfft",
        (2,): "add and atan2 div eq floor_divide gather hypot le logaddexp lt matmul maximum minimum mul ne or "
        "overwrite pow remainder sub xor copysign direction fmod gap gcd nextafter shift_left shift_right solve "
        "pseudo_inverse softplus softplus_gate fft",
        (2, "odd"): "irfft",
        (2, "right"): "searchsorted",
        (3,): "where monomial sylvester",
        (6,): "resolvent",
        (8,): "singular_resolvent",
        (1, "full"): "qr svd",
        (2, "lower", "right", "transposed"): "triangular_solve",
        (2, "below", "transposed"): "banded_solve",
        (2, "order"): "cusp",
        (1, "order"): "polygamma sinc erfcx",
        (1, "degree"): "bessel_j spherical_j",
        (1, "coefficients"): "power_series",
        (1, "dtype"): "cast",
        (1, "exponent"): "integer_power",
        (1, "axes"): "max min prod sum transpose",
        (1, "shape"): "broadcast reshape",
        (1, "window"): "slice",
        (1, "shape", "window"): "pad",
        (None, "axis"): "concatenate",
        (2, "failure"): "checked",
        (2, "rows"): "scatter_add scatter_max",
    }
    expected = {name: usage for usage, names in primitives.items() for name in names.split()}
    assert {name: (x.operands, *x.attributes) for name, x in USAGES.items()} == expected
    calls = {name for name, primitive in PRIMITIVES.items() if primitive.family in (Family.CALL, Family.CONTROL)}
    assert {*PRIMITIVES, *FILE_NAMES.values()} - calls == set(USAGES), (
        "a new primitive needs a name in saving/vocabulary.py"
    )
    plain = (
        "abs add bool ceil eq floor floordiv ge gt imag le lt mod mul ne neg pos pow real round same_type sub truediv"
    )
    assert sorted(x for x in FUNCTIONS if "." not in x) == plain.split()
    ufuncs = (
        "absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign cos cosh deg2rad degrees "
        "divide equal exp exp2 expm1 fabs float_power floor floor_divide fmax fmin fmod greater greater_equal hypot "
        "isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp maximum minimum multiply negative "
        "not_equal positive power rad2deg radians reciprocal remainder rint sign sin sinh sqrt square subtract tan "
        "tanh trunc"
    )
    assert sorted(x for x in FUNCTIONS if "." in x) == [f"numpy.{name}" for name in ufuncs.split()]


def test_the_format_covers_all_that_a_trace_records():
    elsewhere = {"inputs", "tree", "leaves", "shapes", "numbers", "effects"}  # stored in another form
    elsewhere.add("modes")  # which only explains how the stored graph came about
    assert {x.name for x in dataclasses.fields(Traced)} - set(json.loads(TEXT)["traces"][0]) == elsewhere


@pytest.mark.parametrize("name", [name for name in USAGES if name in PRIMITIVES])
def test_every_primitive_survives(name):
    primitive, rng = PRIMITIVES[name], np.random.default_rng(0)
    for example in primitive.examples:
        arrays = [rng.uniform(example.low, example.high, x) if type(x) is tuple else x for x in example.operands]
        f = sj.compile(applying(primitive, example), backend="numpy")
        f(*arrays)
        sj.save(f, buffer := io.BytesIO())
        assert_same(load(buffer.getvalue())(*arrays), evaluated(primitive, example, arrays))


def backward(name, attrs, gradient=4):
    return {"name": "F", "results": 1, "nodes": [[name, attrs, [0]]], "gradients": [gradient]}


N = [[1, [0]]]
DEEP_TREE = reduce(lambda inner, _: ["list", [inner]], range(40), None)
DEEP_SIZE = reduce(lambda inner, _: [[1, [[inner, 2]]]], range(40), N)
BAD_FILES = [
    (b"", "truncated"),
    (GOOD[:-1], "truncated"),
    (GOOD + b"\0", "oversized"),
    (GOOD[:12] + struct.pack("<Q", 2**40) + GOOD[20:], "oversized"),
    (GOOD[:20] + struct.pack("<Q", 2**60) + GOOD[28:], "oversized"),
    (GOOD[:8] + b"\2" + GOOD[9:], "newer format version 2"),
    (GOOD.replace(b"matmul", b"matmux"), "altered"),
    (GOOD.replace(b"\r\n", b"\n"), "not a file that sj.save wrote"),
    (packed(b"[" * 200_000), "nests too deeply"),
    (packed(b"{"), "not JSON"),
    (packed(TEXT, DATA[:-1]), "more data"),
    (packed(TEXT, DATA + b"\0"), "unused"),
    (changed(["backend"], "os.system"), "no back end"),
    (changed(["arrays", 0, 0], "object"), "no dtype"),
    (with_node("opaque", {}), "no primitive 'opaque'"),
    (with_node("custom_gradient", backward("sum", {"axes": [0]}), [0, 0]), "gradient differs in type"),
    (with_node("custom_gradient", backward("slice", {"window": [[1, 4, 1]]}), [0, 0]), "does not lie within"),
    (with_node("exp", {}, dtype="int64"), "exp does not take int64"),
    (with_node("xor", {}, [0, 0]), "xor does not take float64"),
    (with_node("add", {}), "does not take 1 operand"),
    (with_node("neg", {}, [1]), "outside the range"),
    (with_node("neg", {}, [-1]), "outside the range"),
    (with_node("neg", {"out": 0}), "expected the fields"),
    (with_node("slice", {"window": [[2, 3, 1]]}), "does not lie within"),
    (with_node("slice", {"window": [[0, 2.0, 1]]}), "expected int"),
    (with_node("pad", {"window": [[0, 4, 2]], "shape": [6]}), "does not lie within"),
    (with_node("concatenate", {"axis": 1}), "axis is out of range"),
    (with_node("scatter_add", {"rows": -1}, [0, 0], "int64"), "negative size"),
    (with_node("broadcast", {"shape": [2**30, 2**30, 4]}), "over 68719476736 bytes"),
    (with_node("reshape", {"shape": ["__import__('os')"]}), "expected int"),
    (with_node("broadcast", {"shape": [N, 4]}), "outside the range"),
    (with_node("neg", {}, shape=[[[2, [0]]]]), "one symbol"),
    (with_node("reshape", {"shape": [DEEP_SIZE]}, shape=[N]), "nests too deeply"),
    (with_node("integer_power", {"exponent": 10**100}), "outside the range"),
    (with_node("neg", {}, results=DEEP_TREE), "nest over 32"),
    (with_node("neg", {}, formulas=[["eval", ["1"]]]), "no function 'eval'"),
    (with_node("neg", {}, formulas=[["mul", ["a", 9]]]), "only numbers"),
    (with_node("sum", {"axes": [0]}, updates=[[0, 0, True]]), "changes a type"),
    (with_node("sum", {"axes": [0]}, views=[[["output", 0], ["operand", 0], [], False]]), "do not lead"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        load(content)


def test_max_bytes():
    assert load(GOOD, max_bytes=len(GOOD)).hits == 0
    with pytest.raises(ValueError, match="oversized"):
        load(GOOD, max_bytes=len(GOOD) - 1)


@pytest.mark.parametrize(
    ("name", "attrs", "safe", "expected", "unsafe"),
    [
        ("slice", {"window": [[5, 2, 1]]}, 7, [5, 6], 6),
        ("slice", {"window": [[0, [[1, [0]], [-4, []]], 1]]}, 6, [0, 1], 3),
        ("pad", {"window": [[0, N, 1]], "shape": [4]}, 3, [0, 1, 2, 0], 5),
        ("broadcast", {"shape": [[[1, [0] * 8], [-255, []]], N]}, 2, [[0, 1]], 1000),
    ],
)
def test_symbolic_graphs_are_checked_at_each_size(name, attrs, safe, expected, unsafe):
    f = load(with_node(name, attrs, shape=[N]))
    assert f(np.arange(float(safe))).tolist() == expected
    calls = sj.counters().native_calls
    with pytest.raises(ValueError, match=rf"invalid at the sizes \({unsafe},\)"):
        f(np.arange(float(unsafe)))
    assert sj.counters().native_calls == calls


def test_a_backward_is_checked_at_each_size():
    f = load(with_node("custom_gradient", backward("slice", {"window": [[5, 2, 1]]}, 0), [0, 0], shape=[N]))
    assert f(np.ones(7)).tolist() == [1] * 7
    with pytest.raises(ValueError, match="invalid at the sizes"):
        f(np.ones(6))


@pytest.mark.parametrize(
    "formulas",
    [
        [["pow", [9, 10**12]]],
        [["round", [9, -(10**12)]]],
        [["mul", [9, 9]], *(["mul", [["formula", i]] * 2] for i in range(60))],
    ],
)
def test_formulas_can_not_grow_without_bound(formulas):
    f = load(with_node("neg", {}, formulas=formulas, results=["computed", ["formula", len(formulas) - 1]]))
    with pytest.raises((OverflowError, ValueError), match=r"4096 bits|no trace"):
        f(np.ones(4))


def test_names_stay_text():
    text = "'\"); raise SystemExit #\n"
    results = ["dict", [[text, ["named_tuple", [text, [["field", text]]]]]]]
    f = load(
        with_node("neg", {}, results=results, formulas=[["bool", [1]]], assumptions=[[["formula", 0], True, text]])
    )
    result = f(np.ones(4))[text]
    assert (type(result).__name__, result.field) == (text, text)


@seeded
@given(st.integers(0, len(GOOD) - 1), st.integers(0, 8), st.binary(max_size=8))
def test_any_damage_is_noticed(start, length, replacement):
    damaged = GOOD[:start] + replacement + GOOD[start + length :]
    if damaged != GOOD:
        with pytest.raises(ValueError, match=r"truncated|altered|oversized|newer"):
            load(damaged)


def parts(value, path=()):
    children = value.items() if type(value) is dict else enumerate(value) if type(value) is list else ()
    for key, child in children:
        yield (*path, key), child
        yield from parts(child, (*path, key))


PARTS = list(parts(json.loads(TEXT)))


@st.composite
def repaired_files(draw):
    path, old = draw(st.sampled_from(PARTS))
    alike = st.sampled_from([x for _, x in PARTS if type(x) is type(old)])
    odd = st.sampled_from([None, True, -1, 7, 2**70, 0.5, "", "bool", "int8", "gather", [], {}, N])
    return changed(path, draw(alike | alike | odd))


@seeded
@given(repaired_files())
def test_a_repaired_checksum_gives_a_value_error_or_a_sound_function(content):
    try:
        f = load(content, backend="numpy")
    except ValueError as error:
        assert "can't load" in str(error)
        return
    sj.save(f, first := io.BytesIO())
    sj.save(load(first.getvalue()), second := io.BytesIO())
    assert first.getvalue() == second.getvalue()
    with suppress(ValueError, ArithmeticError):
        f(leaf(np.ones((9, 2))), rate=0.5)
