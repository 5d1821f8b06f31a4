"""Lets a derivative rule be written as its formula, such as `g / (2 * out)`.

The formula runs once, on placeholders, and is translated to the calls of `ap` that one would otherwise write out:
`ap(div, g, ap(mul, out, 2))`. So the notation costs the eager tape nothing.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def _operator(name: str, is_reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    return lambda self, other: Expression(name, (other, self) if is_reflected else (self, other))


class Expression:
    """An operation on other expressions and Python numbers or, without operands, a parameter of the formula.

    `operation` is a primitive, the name of a primitive, or the name of the parameter.
    """

    def __init__(self, operation: Any, operands: Sequence[Any] = (), attrs: Mapping[str, Any] | None = None) -> None:
        self.operation, self.operands, self.attrs = operation, operands, attrs or {}

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", is_reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", is_reflected=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Expression:
        return Expression("neg", (self,))

    def __abs__(self) -> Expression:
        return Expression("abs", (self,))

    def __getitem__(self, index: int) -> Expression:
        raise TypeError("the rule of a primitive with several results must take `ap`, since a cotangent may be absent")

    def __bool__(self) -> bool:
        raise TypeError("a formula can't branch on a value; use where")


def _count_uses(expression: Any, uses: Counter[int]) -> None:
    if isinstance(expression, Expression):
        uses[id(expression)] += 1
        for operand in expression.operands if uses[id(expression)] == 1 else ():
            _count_uses(operand, uses)


def as_rule(rule: Callable[..., Any], primitives: Mapping[str, Any]) -> Callable[..., Any]:
    """Translates a formula to a rule that takes `ap`, and returns any other rule unchanged.

    Each parameter that the formula doesn't use gets a leading underscore, so that its value is not saved.
    """
    names = list(inspect.signature(rule).parameters)
    if names[0] == "ap":
        return rule
    parameters = [Expression(name.lstrip("_")) for name in names]
    uses: Counter[int] = Counter()
    _count_uses(result := rule(*parameters), uses)
    namespace: dict[str, Any] = {"__name__": __name__}
    variables = {id(x): x.operation if uses[id(x)] else f"_{x.operation}" for x in parameters}

    def constant(value: Any) -> str:
        namespace[name := f"constant{len(namespace)}"] = value
        return name

    def source(x: Any) -> str:
        if not isinstance(x, Expression):
            return constant(x)
        if id(x) in variables:
            return variables[id(x)]
        primitive = primitives[x.operation] if isinstance(x.operation, str) else x.operation
        attrs = [f"{name}={constant(value)}" for name, value in x.attrs.items()]
        call = f"ap({', '.join([constant(primitive), *map(source, x.operands), *attrs])})"
        if uses[id(x)] == 1:
            return call
        variables[id(x)] = f"shared{len(variables)}"
        return f"({variables[id(x)]} := {call})"

    text = f"lambda ap, {', '.join(variables.values())}: {source(result)}"
    return eval(
        compile(text, __file__, "eval"), namespace
    )  # under this file's name, it isn't taken for the user's code
