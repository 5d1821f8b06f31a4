"""Tables of one-line expressions over a few named arrays, which run on ndarrays and on tensors alike."""

import re
import warnings

import numpy as np
import scipy.special
from harness import normal
from numpy.lib.stride_tricks import sliding_window_view

ARRAYS = {
    "x": normal(2, 3, 4),
    "m": normal(3, 4),
    "v": normal(4),
    "s": np.array(0.7),
    "e": np.zeros((0, 3)),
    "f": normal(3, 4, seed=1).astype(np.float32),
    "n": np.array([[3, -7, 0, 5], [1, 2, -128, 127], [4, 4, -1, 9]], np.int8),
    "u": np.array([0, 1, 200, 2**63 + 1], np.uint64),
    "i": np.array([2, 0, -1, 2]),
    "q": normal(3, 3),
    "c": normal(3, 3, 3),
    "w": np.array([0.5, 1.0, 2.5, 2.75]),
    "z": np.array([[0.0, 1.0, 1.0, -2.0], [0.0, 0.0, 3.0, 3.0], [-1.0, -1.0, -1.0, 2.0]]),
    "h": np.array([[np.nan, 1.0, 2.0, -1.0], [0.5, np.nan, 4.0, 3.0], [0.25, 1.5, np.nan, np.nan]]),
    "k": np.array([[1, 0], [3, 3], [-1, 2]]),
    "b": normal(3, 4, seed=2) > 0,
}


def after(write, target, *args, **kwargs):
    """A copy of `target`, after a function that works in place."""
    target = target.copy()
    write(target, *args, **kwargs)
    return target


def into(function, like, *args, **kwargs):
    """What a function leaves in an `out` that is a copy of `like`."""
    out = like.copy()
    assert function(*args, **kwargs, out=out) is out
    return out


_NAMES = {"special": scipy.special, "windows": sliding_window_view, "after": after, "into": into}


def function_of(expressions, library=np):
    """A function that gives the list of their values, and the arrays that it takes."""
    source = expressions.replace(";", ",")
    unquoted = re.sub("'.*?'|\".*?\"", "", source)
    names = [name for name in ARRAYS if re.search(rf"(?<![\w.]){name}\b(?!=[^=])", unquoted)]
    fn = eval(f"lambda {', '.join(names)}: [{source}]", {"np": library, **_NAMES})
    return fn, [ARRAYS[name] for name in names]


def each_of(table):
    return [expression for line in table.strip().splitlines() for expression in line.split("; ")]


def smooth(expressions):
    """Those that give float64 from float64 alone, without a NaN."""

    def keeps(expression):
        fn, arrays = function_of(expression)
        with warnings.catch_warnings(action="ignore"):
            result = np.asarray(fn(*arrays)[0])
        floats = {x.dtype for x in arrays if x.dtype.kind == "f"}
        return floats == {result.dtype} == {np.dtype(float)} and np.all(np.abs(result) < 30)

    return "; ".join(filter(keeps, expressions.split("; ")))
