"""The elementwise family. Operands broadcast as in NumPy, and their dtypes are already promoted."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from stagejit.ir.graph import Constant, Rewriter, Value
from stagejit.ir.primitive import Attrs, Example, Family, Primitive, Rules
from stagejit.ir.types import BOOL, Type, broadcast_shapes
from stagejit.ops.shaping import broadcast, filled, sum_to

_EXAMPLE_SHAPES = ((3, 5), (5,), (3, 1))
_HIGHEST_ORDER = 100  # beyond it, factorials in the formulas overflow


def same_type(*operands: Value, **_attrs: Any) -> Type:
    if any(x.dtype != operands[0].dtype for x in operands):
        raise TypeError(f"the operands differ in dtype: {', '.join(x.dtype.name for x in operands)}")
    return Type(operands[0].dtype, broadcast_shapes(*[x.shape for x in operands]))


def boolean_type(*operands: Value) -> Type:
    return Type(BOOL, same_type(*operands).shape)


def checked_order(order: int) -> int:
    if type(order) is not int or not 0 <= order <= _HIGHEST_ORDER:
        raise ValueError(f"the order of a derivative must be an integer from 0 to {_HIGHEST_ORDER}, not {order}")
    return order


def type_with_order(x: Value, order: int) -> Type:
    """For a primitive that is a function's derivative of any `order`."""
    checked_order(order)
    return x.type


def elementwise(
    name: str,
    evaluate: Callable[..., Any],
    *rules: Callable[..., Any] | None,
    body: Callable[..., Any] | None = None,
    infer: Callable[..., Type] = same_type,
    domain: tuple[float, float] | None = None,
    examples: tuple[Example, ...] = (),
    **fields: Any,
) -> Primitive:
    """Declares a primitive. Without a `body`, it is the scalar instruction of the same name.

    A function that has poles gives a `domain` that avoids them, from which its tests take their operands.
    """
    return Primitive(
        name,
        Family.ELEMENTWISE,
        infer,
        evaluate,
        Rules(*rules, fit=sum_to) if rules else None,
        body=body or (lambda b, *operands: b(name, *operands)),
        examples=examples
        or (Example(_EXAMPLE_SHAPES[: len(rules) or getattr(evaluate, "nin", 1)], {}, *domain or ()),),
        **{"takes_out": isinstance(evaluate, np.ufunc), "has_poles": domain is not None, **fields},
    )


def flat(ap: Any, g: Any, _out: Any, _x: Any, _y: Any = None) -> Any:
    """The rule of a step function. As in PyTorch, its gradient is zero rather than absent."""
    return filled(ap, 0, g)


def has_slope(rule: Callable[..., Any] | None) -> TypeGuard[Callable[..., Any]]:
    """Whether a tangent passes through the operand that has this rule."""
    return rule is not None and rule is not flat


def is_number(x: Value, number: float) -> bool:
    return isinstance(x, Constant) and not x.shape and bool(x.array == number)


def before_broadcasting(rw: Rewriter, primitive: Primitive, operands: Sequence[Value], attrs: Attrs) -> Value | None:
    """The family's own rewrite: compute on the arrays that were broadcast, which are smaller, and repeat the result."""
    sources = [node.operands[0] if (node := rw.producer(x, broadcast)) else x for x in operands]
    if sources == list(operands):
        return None
    return rw(broadcast, rw(primitive, *sources, **attrs), shape=primitive.infer(*operands, **attrs).shape)
