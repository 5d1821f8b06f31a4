"""The scalar fallback: the C library, called in a loop over the lanes."""

from collections.abc import Callable
from functools import wraps

from stagejit.backends.cpu.assembly import Reg, Variable
from stagejit.backends.cpu.target import host


def _call_per_lane(name: str, *operands: Reg) -> Reg:
    fn, ty = operands[0].fn, operands[0].ty
    scalar, symbol = ty.times(1), f"{name}f" if ty.bits == 32 else name
    if ty.lanes == 1:
        return fn.call(symbol, scalar, *operands)
    buffers = [fn.allocate(str(ty)) for _ in operands]
    for buffer, operand in zip(buffers, operands):
        buffer.store(operand)
    with fn.loop(0, ty.lanes) as lane:
        items = [buffer.offset(lane, scalar.itemsize) for buffer in buffers]
        items[0].store(fn.call(symbol, scalar, *(item.load(scalar) for item in items)))
    return buffers[0].load(ty)


def replace_lanes(result: Reg, rare: Reg, name: str, x: Reg) -> Reg:
    """`result`, with the library's `name(x)` in the lanes where `rare` holds."""
    patched = Variable(result)
    with x.fn.when(rare.any(), rare=True):
        patched.set(rare.select(_call_per_lane(name, x), result))
    return patched.get()


def without_fma(name: str) -> Callable[[Callable[..., Reg]], Callable[..., Reg]]:
    """Decorates a function that needs fused multiply-adds.

    On a processor without them, libm's `name` is called instead.
    """

    def decorate(function: Callable[..., Reg]) -> Callable[..., Reg]:
        @wraps(function)
        def emit(*operands: Reg) -> Reg:
            return function(*operands) if host().has_fma else _call_per_lane(name, *operands)

        return emit

    return decorate
