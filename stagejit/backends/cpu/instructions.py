"""Renders scalar instructions on vectors."""

import operator
from collections.abc import Callable

from stagejit.backends.cpu.assembly import Reg
from stagejit.backends.cpu.vecmath import FUNCTIONS


def _extremum(x: Reg, y: Reg, larger: bool) -> Reg:
    chosen = x.max(y) if larger else x.min(y)
    return x.ne(x).select(x, chosen) if x.ty.kind == "f" else chosen


def _absolute(x: Reg) -> Reg:
    if x.ty.kind == "f":
        return x.intrinsic("fabs")
    return (x < 0).select(-x, x) if x.ty.kind == "i" else x


def _rounding(name: str) -> Callable[[Reg], Reg]:
    return lambda x: x.intrinsic(name) if x.ty.kind == "f" else x


OPERATIONS: dict[str, Callable[..., Reg]] = {
    **FUNCTIONS,
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "add": lambda x, y: x | y if x.ty.kind == "b" else x + y,
    "mul": lambda x, y: x & y if x.ty.kind == "b" else x * y,
    "sub": operator.sub,
    "div": operator.truediv,
    "rem": operator.mod,
    "neg": operator.neg,
    "abs": _absolute,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "copysign": lambda x, y: x.intrinsic("copysign", y),
    "maximum": lambda x, y: _extremum(x, y, larger=True),
    "minimum": lambda x, y: _extremum(x, y, larger=False),
    "lt": operator.lt,
    "le": operator.le,
    "eq": Reg.eq,
    "ne": Reg.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "bitcast": lambda x: x.bitcast("u" if x.ty.kind == "f" else "f"),
    "select": Reg.select,
}


def across_lanes(combine: str, vector: Reg) -> Reg:
    while (half := vector.ty.lanes // 2) > 0:
        vector = OPERATIONS[combine](vector.shuffle(vector, range(half)), vector.shuffle(vector, range(half, 2 * half)))
    return vector
