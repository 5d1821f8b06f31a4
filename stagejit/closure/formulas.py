"""Generates the code for what a trace computes from sizes and number arguments."""

from typing import Any

from stagejit.closure.source import Source
from stagejit.eager.dynamic import Argument, Formula
from stagejit.ir.sizes import Size


class Formulas:
    """Symbols are the variables that their names spell, and `numbers` has those of the arguments."""

    def __init__(self, source: Source, failure: Any) -> None:
        self._source, self._failure = source, failure
        self.numbers: dict[int, str] = {}
        self._computed: dict[int, str] = {}

    def name(self, formula: Any) -> str:
        """Computes each formula once. It doesn't recurse, since a loop can make a long chain of them."""
        pending = [formula] if isinstance(formula, Formula) else []
        while pending:
            top = pending[-1]
            if missing := [x for x in top.operands if isinstance(x, Formula) and id(x) not in self._computed]:
                pending += missing
            elif id(pending.pop()) not in self._computed:
                call = self._source.call(top.function, *map(self._known, top.operands))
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
