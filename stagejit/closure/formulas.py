"""Generates the code for what a trace computes from sizes and number arguments."""

from collections.abc import Callable
from typing import Any

from stagejit.eager.dynamic import Argument, Formula
from stagejit.ir.sizes import Size
from stagejit.source import Source


class Formulas:
    """Writes formulas into `source`, which returns `failure` if one of them raises an `ArithmeticError`.

    A symbolic size is read from the variable of its own name, such as `s0`.
    """

    def __init__(self, source: Source, failure: Any) -> None:
        self._source, self._failure = source, failure
        self.numbers: dict[int, str] = {}  # the variable of each number argument, by its position among the leaves
        self.through: Callable[..., Any] | None = None  # if set, `through(f, *operands)` is called for `f(*operands)`
        self._computed: dict[int, str] = {}

    def name(self, formula: Any) -> str:
        """The variable that holds a formula, which is computed only once. A chain of them is too deep to recurse."""
        pending = [formula] if isinstance(formula, Formula) else []
        while pending:
            top = pending[-1]
            if missing := [x for x in top.operands if isinstance(x, Formula) and id(x) not in self._computed]:
                pending += missing
            elif id(pending.pop()) not in self._computed:
                parts = [top.function, *top.operands] if self.through else top.operands
                call = self._source.call(self.through or top.function, *map(self._known, parts))
                name = self._computed[id(top)] = self._source.variable()
                self._source.line(f"try: {name} = {call}")
                self._source.line(f"except ArithmeticError: return {self._source.constant(self._failure)}")
        return self._known(formula)

    def _known(self, part: Any) -> str:
        if isinstance(part, Formula):
            return self._computed[id(part)]
        if isinstance(part, Argument):
            return self.numbers[part.leaf]
        return f"({part!r})" if isinstance(part, Size) else self._source.constant(part)
