"""Plain values, sizes and attributes, to and from JSON."""

import math
import struct
from typing import Any

import numpy as np

from stagejit.errors import UnsupportedError
from stagejit.ir.layout import Span
from stagejit.ir.primitive import Attrs
from stagejit.ir.sizes import Size, Symbol, symbol
from stagejit.ir.types import DTYPES, Shape
from stagejit.modes import errstate
from stagejit.ops.checks import FAILURES
from stagejit.saving.fields import integer, named, record, require, row, rows, short, tagged, typed
from stagejit.saving.vocabulary import DTYPE_NAMES, NUMBER_TYPES

MOST_BYTES = 2**36  # of one array
MOST_DEPTH = 32
_MOST_AXES = 64
_MOST_TERMS, _MOST_DEGREE, _MOST_QUOTIENTS = 64, 8, 8
_MOST_EXPONENT = 1024
_MOST_ORDER = 32  # of a derivative that is a primitive of its own
_COMPLEX_TYPES: dict[str, type] = {f"{kind.__name__}_number": kind for kind in (complex, np.complex64, np.complex128)}
_TYPE_NAMES = {kind: name for name, kind in NUMBER_TYPES.items()}


def write_literal(value: Any, place: str) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return ["float", struct.pack("<d", value).hex()]
    if kind in _COMPLEX_TYPES.values():
        return [kind.__name__ + "_number", [write_literal(float(part), place) for part in (value.real, value.imag)]]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is tuple:
        return ["values", [write_literal(each, place) for each in value]]
    if kind is slice:
        return ["slice", [write_literal(each, place) for each in (value.start, value.stop, value.step)]]
    if isinstance(value, np.generic) and value.dtype in DTYPES:
        return ["scalar", [value.dtype.name, write_literal(value.item(), place)]]
    if isinstance(value, np.dtype) and value in DTYPES:
        return ["dtype", value.name]
    if kind is type and value in _TYPE_NAMES:
        return ["type", _TYPE_NAMES[value]]
    raise UnsupportedError(f"can't save {place}, which is a {kind.__qualname__} object")


def read_literal(value: Any, depth: int = 0) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    require(depth < MOST_DEPTH, "a value nests too deeply")
    match tagged(value):
        case "float", bits:
            require(len(packed := bytes.fromhex(typed(bits, str))) == 8, "a float must have 8 bytes")
            return struct.unpack("<d", packed)[0]
        case tag, parts if tag in _COMPLEX_TYPES:
            real, imag = (typed(read_literal(each, depth + 1), float) for each in row(parts, 2))
            with errstate(all="ignore"):
                return _COMPLEX_TYPES[tag](complex(real, imag))
        case "bytes", digits:
            return bytes.fromhex(typed(digits, str))
        case "values", items:
            return tuple(read_literal(each, depth + 1) for each in typed(items, list))
        case "slice", items:
            return slice(*(read_literal(each, depth + 1) for each in row(items, 3)))
        case "scalar", pair:
            dtype = read_dtype(row(pair, 2)[0])
            with errstate(all="ignore"):
                return dtype.type(typed(read_literal(pair[1], depth + 1), type(dtype.type(0).item())))
        case "dtype", name:
            return read_dtype(name)
        case "type", name:
            return named(name, NUMBER_TYPES, "type")
    raise ValueError(f"there is no kind of value {value[0][:40]!r}")


def read_dtype(name: Any) -> np.dtype:
    return named(name, DTYPE_NAMES, "dtype")


def write_size(size: Any) -> Any:
    if not isinstance(size, Size):
        return int(size)
    terms = [
        [factor, [x.number if isinstance(x, Symbol) else [write_size(x.dividend), x.divisor] for x in atoms]]
        for atoms, factor in size.terms.items()
    ]
    return sorted(terms, key=repr)


def read_size(value: Any, symbols: int, depth: int = 0) -> Any:
    """Sizes enter generated code by their `repr`, so they are built by arithmetic on checked ints alone."""
    if type(value) is not list:
        return integer(value, -MOST_BYTES, MOST_BYTES)
    require(depth < _MOST_QUOTIENTS, "a size nests too deeply")

    def atom(each: Any) -> Any:
        if type(each) is not list:
            return symbol(integer(each, 0, symbols - 1))
        quotient = read_size(row(each, 2)[0], symbols, depth + 1) // integer(each[1], 1, MOST_BYTES)
        require(isinstance(quotient, Size) and len(quotient.terms) == 1, "a quotient is not in its lowest terms")
        return quotient

    return sum(
        integer(factor, -MOST_BYTES, MOST_BYTES) * math.prod(map(atom, short(atoms, _MOST_DEGREE)))
        for factor, atoms in rows(short(value, _MOST_TERMS), 2)
    )


def read_shape(value: Any, symbols: int) -> Shape:
    return tuple(read_size(size, symbols) for size in short(value, _MOST_AXES))


def write_attribute(value: Any) -> Any:
    if isinstance(value, np.dtype | bool | str):
        return value.name if isinstance(value, np.dtype) else value
    if type(value) is float:
        return write_literal(value, "an attribute")
    return [write_attribute(each) for each in value] if isinstance(value, tuple | list) else write_size(value)


def read_attributes(value: Any, names: tuple[str, ...], symbols: int) -> Attrs:
    def attribute(name: str, content: Any) -> Any:
        match name:
            case "dtype":
                return read_dtype(content)
            case "exponent" | "degree":
                return integer(content, 0, _MOST_EXPONENT)
            case "coefficients":
                return tuple(typed(read_literal(each), float) for each in short(content, _MOST_EXPONENT))
            case "order":
                return integer(content, 0, _MOST_ORDER)
            case "below":
                return integer(content, 0, MOST_BYTES)
            case "right" | "lower" | "transposed" | "full" | "odd":
                return typed(content, bool)
            case "axis":
                return integer(content, 0, _MOST_AXES - 1)
            case "axes":
                return tuple(attribute("axis", axis) for axis in short(content, _MOST_AXES))
            case "failure":
                return named(content, {name: name for name in FAILURES}, "failure")
            case "rows":
                return read_size(content, symbols)
            case "shape":
                return read_shape(content, symbols)
        return tuple(Span(*read_shape(span, symbols)) for span in rows(short(content, _MOST_AXES), 3))

    return {name: attribute(name, record(value, names)[name]) for name in sorted(record(value, names))}
