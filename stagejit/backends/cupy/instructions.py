"""Renders scalar instructions, with NumPy's results where C's differ or are undefined."""

import numpy as np

from stagejit.backends.cupy.source import Expr, KernelBuilder, bits_of, c_type, literal
from stagejit.errors import UnsupportedError

PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64; typedef float f32;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef double f64;
template <class To, class From> __device__ inline To bitcast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };
// These hide that a value is the same as before, or a fused kernel would keep all its calls' arguments in registers.
__device__ inline u32 anew(u32 x) { asm volatile("" : "+r"(x)); return x; }
#ifdef __CUDA_ARCH__
__device__ inline u32 thread_anew() { u32 x; asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x)); return x; }
__device__ inline u32 block_anew() { u32 x; asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(x)); return x; }
#endif
extern __shared__ Vector<u8, 16> shared_memory[];
"""

_I32, _I64, _U32, _U64 = map(np.dtype, ("i4", "i8", "u4", "u8"))

_WRAPPING = {"add": "+", "sub": "-", "mul": "*"}
_INFIX = {**_WRAPPING, "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shift_right": ">>"}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "sub": "xor"}
_ROUNDING = ("floor", "ceil", "trunc", "rint")
_MATH = {
    **{name: name for name in (*_ROUNDING, "sqrt", "cbrt", "hypot", "pow", "copysign", "erf", "erfc")},
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "atan2")},
    **{f"{a}{name}{h}": f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")},
    "abs": "fabs",
    "rem": "fmod",
}


def compute(fn: KernelBuilder, op: str, dtype: np.dtype, *args: Expr) -> Expr:
    """A variable of `dtype` that holds the result."""
    return fn.let(dtype, _expression(fn, op, dtype, *args))


def _unsigned(x: Expr) -> Expr:
    """Converts `x` to an unsigned type, so that arithmetic wraps. It is too wide for C to promote to a signed one."""
    return x.to(_U64 if x.dtype.itemsize == 8 else _U32)


def _expression(fn: KernelBuilder, op: str, dtype: np.dtype, x: Expr, *others: Expr) -> object:
    y, kind = others[0] if others else x, x.dtype.kind
    op = _ON_BOOLS.get(op, op) if kind == "b" else op
    if kind == "f" and op in _MATH:
        return f"{_MATH[op]}{'f' if dtype.itemsize == 4 else ''}({', '.join(map(str, (x, *others)))})"
    if kind != "f" and op in _WRAPPING:
        return f"{_unsigned(x)} {_WRAPPING[op]} {_unsigned(y)}"
    if op in _INFIX:
        return f"{x} {_INFIX[op]} {y}"
    match op:
        case "select":
            return f"{x} ? {y} : {others[1]}"
        case "cast":
            return _truncated(fn, x, dtype) if kind == "f" and dtype.kind in "iu" else x.to(dtype)
        case "bitcast":
            return f"bitcast<{c_type(dtype)}>({x})"
        case "neg":
            return f"-{x if kind == 'f' else _unsigned(x)}"
        case "abs":
            return f"{x} < 0 ? -{_unsigned(x)} : {_unsigned(x)}" if kind == "i" else x
        case "not":
            return f"!{x}" if kind == "b" else f"~{x}"
        case "maximum" | "minimum":
            is_nan = f" || {x} != {x}" if kind == "f" else ""
            return f"{x} {'>' if op == 'maximum' else '<'} {y}{is_nan} ? {x} : {y}"
        case "shift_left":
            return f"{_unsigned(x)} << {y}"
        case "sigmoid":
            small, one = compute(fn, "exp", dtype, Expr(f"-{compute(fn, 'abs', dtype, x)}", dtype)), literal(1, dtype)
            return f"({x} < 0 ? {small} : {one}) / ({one} + {small})"
        case _ if op in _ROUNDING:
            return x
    raise UnsupportedError(f"the cupy back end has no instruction {op!r} for {x.dtype}")


def _truncated(fn: KernelBuilder, x: Expr, dtype: np.dtype) -> object:
    """Casts a float to an integer as NumPy does on x86-64.

    A float that is out of range becomes the least int32 or int64, which then wraps to `dtype`.
    """
    through = _I32 if dtype.itemsize < 4 or dtype == _I32 else _I64
    least = int(np.iinfo(through).min)
    low, high = literal(least, x.dtype), literal(-least, x.dtype)
    signed = fn.let(through, f"{x} >= {low} && {x} < {high} ? {x.to(through)} : {literal(least, through)}")
    if dtype != _U64:
        return signed
    return f"{x} >= {high} ? ({x} < 2 * {high} ? {x.to(_U64)} : 0) : {signed.to(_U64)}"


def combine_atomically(fn: KernelBuilder, op: str, target: Expr, value: Expr) -> None:
    dtype = value.dtype
    if op == "add" and dtype.itemsize >= 4:
        native = dtype if dtype.kind == "f" else bits_of(dtype)
        return fn.emit(f"atomicAdd(({c_type(native)}*)&{target}, {value.to(native)});")
    if op == "maximum" and dtype.itemsize >= 4 and dtype.kind != "f":
        return fn.emit(f"atomicMax(&{target}, {value});")
    # Other cases use compare-and-swap on the aligned word around the element. That word never spans two buffers.
    own = bits_of(dtype)
    word = _unsigned(Expr("", own)).dtype
    address = fn.let(_U64, f"(u64)&{target}")
    shift = fn.let(_U32, f"8 * ({address} % {word.itemsize})")
    pointer = f"({c_type(word)}*)({address} - {shift} / 8)"
    seen = fn.let(word, 0)  # the first attempt guesses the old value, since a plain read would be a data race
    with fn.block("for (;;)"):
        old = fn.let(own, f"{seen} >> {shift}")
        new = compute(fn, "bitcast", own, compute(fn, op, dtype, compute(fn, "bitcast", dtype, old), value))
        found = fn.let(word, f"atomicCAS({pointer}, {seen}, {seen} ^ ({c_type(word)})({old} ^ {new}) << {shift})")
        fn.emit(f"if ({found} == {seen}) break;")
        fn.assign(seen, found)
