"""The sizes of a step's arguments that vary between calls, as PyTorch's symbols, and the code that evaluates them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter


class Sizes:
    """Equal sizes share a symbol, so a call that the trace serves must have them equal too."""

    def __init__(self) -> None:
        self.environment = ShapeEnv()
        self._by_example: dict[int, Any] = {}
        self._symbols: list[Any] = []
        self._places: list[
            list[tuple[int, int]]
        ] = []  # for each symbol, the arguments' positions and axes that have it
        self._fixed: list[tuple[int, int, int]] = []  # the other axes of those arguments, each with its size

    def shape_for(self, position: int, shape: Sequence[int], varying: Sequence[bool]) -> list[Any]:
        """The symbolic shape of the argument at this position. Sizes 0 and 1 stay fixed, since they broadcast."""
        sizes: list[Any] = []
        for axis, (size, varies) in enumerate(zip(shape, varying)):
            if not varies or size < 2:
                self._fixed.append((position, axis, size))
                sizes.append(size)
                continue
            if size not in self._by_example:
                source = ConstantSource(f"size{len(self._symbols)}")
                self._symbols.append(self.environment.create_symbol(size, source, DimDynamic.DYNAMIC))
                self._by_example[size] = self.environment.create_symintnode(self._symbols[-1], hint=size)
                self._places.append([])
            self._places[list(self._by_example).index(size)].append((position, axis))
            sizes.append(self._by_example[size])
        return sizes

    @property
    def is_general(self) -> bool:
        """It isn't if the step has needed one of the sizes as a plain number, as `len` and `range` do."""
        return all(x.free_symbols for x in self.environment.replacements.values())

    def evaluator(self, expression: Any) -> Callable[..., Any]:
        """The function from the symbols' values to that of the expression."""
        text = f"lambda {', '.join(map(str, self._symbols))}: {PythonPrinter().doprint(expression)}"
        return eval(text, {"math": math, "torch": torch})

    @cached_property
    def _holds(self) -> Callable[..., Any]:
        """All that has been assumed of the symbols. Translating may assume more, so this is made only after that."""
        environment = self.environment
        assumed = [guard.expr for guard in environment.guards]
        assumed += [sympy.Eq(x, y, evaluate=False) for x, y in environment.replacements.items() if x in self._symbols]
        assumed += [x.expr for each in environment.deferred_runtime_asserts.values() for x in each]
        for symbol in self._symbols:
            bounds = environment.var_to_range[symbol]
            assumed.append(sympy.Ge(symbol, max(2, bounds.lower), evaluate=False))
            assumed += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        tests = [self.evaluator(x) for x in dict.fromkeys(assumed)]
        return lambda *values: all(test(*values) for test in tests)

    def values(self, leaves: Sequence[Any]) -> list[int] | None:
        """The symbols' values for a call with these flattened arguments, or None if the trace doesn't serve it."""
        values = [leaves[position].shape[axis] for (position, axis), *_ in self._places]
        expected = [(*place, value) for places, value in zip(self._places, values) for place in places]
        for position, axis, size in [*expected, *self._fixed]:
            if leaves[position].shape[axis] != size or not leaves[position].is_contiguous():
                return None
        try:
            return values if self._holds(*values) else None
        except ArithmeticError:
            return None
