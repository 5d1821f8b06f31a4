"""The sizes of a step that vary between calls, as PyTorch's symbols, and the code that evaluates them.

An argument's sizes are known when a call starts. A *late* size is that of a result such as `nonzero`'s, and is known
only once the replay has run that operator.
"""

from __future__ import annotations

import builtins
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from itertools import product
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from stagejit.closure.captured.frames import author_of_frame
from stagejit.closure.captured.libraries import Author

_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_len = len


@wraps(len)
def _symbolic_len(value: Any, /) -> Any:
    """Python's own `len` would turn a fake tensor's length into a plain number."""
    return value.__len__() if type(value) is FakeTensor else _len(value)


def _deciding(compare: Callable[[Any, Any], Any], thread: int) -> Callable[[Any, Any], Any]:
    """Gives the user's code a real `bool`, and so a guard. A symbolic one would fail `is True` without leaving one."""

    def decided(size: Any, other: Any) -> Any:
        result = compare(size, other)
        is_open = type(result) is torch.SymBool and threading.get_ident() == thread
        return bool(result) if is_open and author_of_frame(sys._getframe(1)) is Author.USER else result

    return decided


@contextmanager
def sizes_as_numbers() -> Iterator[None]:
    """In this block, Python code can get a symbolic size from `len`, and compare it as it would an `int`."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(builtins, "len", _symbolic_len))
        for kind, name in product((torch.SymInt, torch.SymFloat), _COMPARISONS):
            stack.enter_context(patch.object(kind, name, _deciding(getattr(kind, name), threading.get_ident())))
        yield


class Sizes:
    """The symbols are numbered: first the arguments', and then the late ones in the order of their operators."""

    def __init__(self) -> None:
        self.environment = ShapeEnv()
        self._symbols: list[Any] = []
        self._of_arguments: dict[tuple[int, int], Any] = {}  # each size, by its two known values
        self._places: list[list[tuple[int, int]]] = []  # for each of those, the positions and axes that have it
        self._fixed: list[tuple[int, int, int]] = []  # the other axes of those arguments, each with its size

    def _new_size(self, example: int) -> Any:
        source = ConstantSource(f"size{len(self._symbols)}")
        self._symbols.append(self.environment.create_symbol(example, source, DimDynamic.DYNAMIC))
        return self.environment.create_symintnode(self._symbols[-1], hint=example)

    def shape_for(self, position: int, example: Sequence[int], other: Sequence[int], varying: Sequence[bool]) -> Any:
        """The symbolic shape of the argument at this position, given its shapes in two calls.

        Sizes that are equal in both calls share a symbol. Sizes 0 and 1 stay fixed, since they broadcast.
        """
        sizes: list[Any] = []
        for axis, (known, varies) in enumerate(zip(zip(example, other), varying)):
            if not varies or known[0] < 2:
                self._fixed.append((position, axis, known[0]))
                sizes.append(known[0])
                continue
            if known not in self._of_arguments:
                self._of_arguments[known] = self._new_size(known[0])
                self._places.append([])
            self._places[list(self._of_arguments).index(known)].append((position, axis))
            sizes.append(self._of_arguments[known])
        return sizes

    def late_size(self, example: int) -> tuple[int, Any]:
        """The number of a new symbol, and the size that it stands for."""
        return len(self._symbols), self._new_size(example)

    @property
    def is_general(self) -> bool:
        """It isn't if the step has needed one of the sizes as a plain number, as `range` does."""
        return all(x.free_symbols for x in self.environment.replacements.values())

    def _last_symbol(self, expression: Any) -> int:
        return max(map(self._symbols.index, expression.free_symbols), default=-1)

    @cached_property
    def _earliest(self) -> dict[Any, Any]:
        """Of two equal symbols PyTorch keeps either. This maps the one that it kept to the one that is known first."""
        return {self.environment.replace(x): x for x in reversed(self._symbols)}

    def _in_earliest(self, expression: Any) -> Any:
        return expression.xreplace({x: y for x, y in self._earliest.items() if x.is_Symbol})

    @property
    def is_in_order(self) -> bool:
        """Whether no size has been replaced by an expression in sizes that are known only later."""
        known = [max(number, len(self._places) - 1) for number in range(len(self._symbols))]
        replaced = [self._in_earliest(self.environment.replace(x)) for x in self._symbols]
        return all(self._last_symbol(x) <= last for x, last in zip(replaced, known))

    def _function(self, expression: Any) -> Callable[..., Any]:
        text = f"lambda {', '.join(map(str, self._symbols))}: {PythonPrinter().doprint(expression)}"
        return eval(text, {"math": math, "torch": torch})

    def evaluator(self, expression: Any) -> Callable[..., Any]:
        """The function from the symbols' values to that of the expression."""
        return self._function(self._in_earliest(self.environment.replace(sympy.sympify(expression))))

    @cached_property
    def _tests(self) -> list[list[Callable[..., Any]]]:
        """For each symbol, the assumptions that it is the last one needed for.

        Translating may assume more, so this is made only after that.
        """
        environment = self.environment
        assumed = [guard.expr for guard in environment.guards]
        assumed += [x.expr for each in environment.deferred_runtime_asserts.values() for x in each]
        for symbol in self._symbols:
            bounds = environment.var_to_range[symbol]
            assumed.append(sympy.Ge(symbol, max(2, bounds.lower), evaluate=False))
            assumed += [sympy.Le(symbol, bounds.upper, evaluate=False)] if bounds.upper.is_Integer else []
        assumed = [x for x in assumed if x.free_symbols <= set(self._symbols)]  # see `_FakeRecorder._with_late_sizes`
        assumed += [self._in_earliest(x) for x in assumed]
        for symbol in self._symbols:
            assumed.append(sympy.Eq(symbol, self._in_earliest(environment.replace(symbol)), evaluate=False))
        tests: list[list[Callable[..., Any]]] = [[] for _ in self._symbols]
        for each in dict.fromkeys(assumed):
            if each.free_symbols:
                tests[self._last_symbol(each)].append(self._function(each))
        return tests

    def _admits(self, values: list[Any], number: int) -> bool:
        try:
            return all(test(*values) for test in self._tests[number])
        except ArithmeticError:
            return False

    def bind(self, values: list[Any], number: int, size: int) -> bool:
        """Enters a late size among the symbols' values, and tells whether the trace serves it."""
        values[number] = size
        return self._admits(values, number)

    def values(self, leaves: Sequence[Any]) -> list[Any] | None:
        """The symbols' values for a call with these flattened arguments, or None if the trace doesn't serve it."""
        known = [leaves[position].shape[axis] for (position, axis), *_ in self._places]
        expected = [(*place, value) for places, value in zip(self._places, known) for place in places]
        for position, axis, size in [*expected, *self._fixed]:
            if leaves[position].shape[axis] != size or not leaves[position].is_contiguous():
                return None
        values = [*known, *[None] * (len(self._symbols) - len(known))]
        return values if all(self._admits(values, number) for number in range(len(known))) else None
