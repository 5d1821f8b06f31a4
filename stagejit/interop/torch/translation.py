"""Interprets captured ATen operators over our own tensors, under a tracer."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import sympy
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from stagejit.eager.context import GradMode, enable_grad, tracing
from stagejit.eager.dynamic import Argument, Dynamic, NeedsFixedError, for_user
from stagejit.eager.handle import read, write
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, shape_of, wrap
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.operators import DTYPES, LOWERINGS, VIEWS
from stagejit.interop.torch.records import SYMBOLIC, Call, CapturedNode, Ref, example_size, refs_in
from stagejit.ir.graph import Value
from stagejit.ir.sizes import symbol, symbols_in
from stagejit.ir.types import Type
from stagejit.modes import errstate
from stagejit.ops.arithmetic import stop_gradient
from stagejit.tracing.tracer import Tracer

_OPERATORS = {FloorDiv: operator.floordiv, Mod: operator.mod, PythonMod: operator.mod}


def _known_divisor(size: Any, shape_env: Any) -> Any:
    """The greatest that Dynamo guards, as after `view(-1, 3)`.

    Our sizes are polynomials, in which `3 * (n // 3)` is not `n`. So the quotient becomes the symbol instead.
    """
    divisors = [x.args[1] for x in shape_env.divisible if x.args[0] == size and size not in x.args[1].free_symbols]
    divisors = [shape_env.replace(x) for x in divisors]
    divisors.append(sympy.Integer(math.lcm(*[int(x) for x in divisors if x.is_Integer])))
    usable = [x for x in divisors if 2 * example_size(x, shape_env) <= example_size(size, shape_env)]
    return max(usable, key=lambda x: (example_size(x, shape_env), str(x)), default=sympy.Integer(1))


class Translation(Tracer):
    """A trace that has no data. Its symbols and its number arguments are expressions in Dynamo's symbols."""

    def __init__(self, narrowing: Mapping[Any, Any]) -> None:
        super().__init__()
        self._narrowing = narrowing
        self.symbols: list[Any] = []
        self.numbers: list[Any] = []
        self.refs: list[Ref] = []  # of the operands
        self.tensors: dict[Ref, Tensor] = {}
        self.initial: dict[Ref, Value] = {}

    def concrete(self, data: Any) -> NoReturn:
        raise LeftToPyTorchError("it needs the values of a tensor")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with tracing(self), enable_grad(), errstate(all="ignore"):
                yield
        except NeedsFixedError:
            raise LeftToPyTorchError("it needs a fixed size or number where one changes") from None

    def size(self, value: Any) -> Any:
        return self._size(self._expression(value), value.node.shape_env) if isinstance(value, torch.SymInt) else value

    def _expression(self, value: Any) -> Any:
        return sympy.sympify(value.node.expr.xreplace(self._narrowing))

    def _symbol(self, expression: Any, shape_env: Any) -> Any:
        if expression not in self.symbols:
            self.symbols.append(expression)
            self.sizes.append(example_size(expression, shape_env))
        return symbol(self.symbols.index(expression))

    def _size(self, expression: Any, shape_env: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and example_size(expression, shape_env) > 1:
            divisor = _known_divisor(expression, shape_env)
            return self._size(divisor, shape_env) * self._symbol(FloorDiv(expression, divisor), shape_env)
        if isinstance(expression, Min | Max) and expression.free_symbols <= shape_env.backed_var_to_val.keys():
            choose = min if isinstance(expression, Min) else max
            chosen = choose(expression.args, key=lambda x: example_size(x, shape_env))
            for other in expression.args:  # Dynamo guards the choice
                shape_env.evaluate_expr(chosen <= other if choose is min else chosen >= other)
            return self._size(chosen, shape_env)
        parts = [self._size(x, shape_env) for x in expression.args]
        if expression.is_Add or expression.is_Mul:
            return sum(parts) if expression.is_Add else math.prod(parts)
        if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
            return math.prod([parts[0]] * parts[1])
        for kind, function in _OPERATORS.items():
            if isinstance(expression, kind):
                return function(*parts)
        raise LeftToPyTorchError(f"the size {expression} is not supported")

    def type_of(self, ref: Ref) -> Type:
        if ref.problem:
            raise LeftToPyTorchError(ref.problem)
        return Type(DTYPES[ref.dtype], tuple(map(self.size, ref.shape)))

    def _number(self, value: Any) -> Any:
        expression = self._expression(value)
        if isinstance(value, torch.SymInt):
            try:
                return for_user(self.size(value))
            except (LeftToPyTorchError, TypeError):
                pass  # it can still be a factor or a term
        if not expression.free_symbols:
            return value.node.pytype(expression)
        self.numbers.append(value)
        hint = value.node.hint
        return Dynamic(value.node.pytype(1 if hint is None else hint), Argument(len(self.numbers) - 1))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Ref):
            return self.tensors[value]
        if isinstance(value, torch.Tensor):
            return Tensor(np.array(value.tolist(), DTYPES[value.dtype]).reshape(value.shape))
        return self._number(value) if isinstance(value, SYMBOLIC) else value

    def _add_operand(self, ref: Ref, requires_grad: bool) -> None:
        dtype, shape = self.type_of(ref)
        tensor = self.tensors[ref] = wrap(new_var((np.empty((), dtype), None)))
        tensor._var = self._input(len(self.refs), tensor._var.data, shape, ref if requires_grad else None, tensor)
        self.initial[ref] = tensor._var.data
        self.refs.append(ref)

    def add(self, each: CapturedNode) -> None:
        read_refs = set(refs_in([(call.args, call.kwargs) for call in each.calls]))
        for ref, requires_grad in each.operands.items():
            if ref in read_refs and ref not in self.tensors:
                self._add_operand(ref, requires_grad and each.grad_enabled)
        for call in each.calls:
            with GradMode(call.grad_enabled or not each.grad_enabled):
                self._apply(call)
        for ref, requires_grad in each.results.items():
            if each.grad_enabled and ref in self.tensors and (read(self.tensors[ref]).edge is None) == requires_grad:
                raise LeftToPyTorchError("PyTorch tracks its gradient differently")

    def _apply(self, call: Call) -> None:
        if call.op in VIEWS and call.args[0] not in self.tensors:
            return  # after a write, autograd takes a view of its base again, for its own use
        if call.op not in LOWERINGS:
            raise LeftToPyTorchError(f"{call.op} is not supported")
        refs = refs_in(call.result)
        types = [self.type_of(ref) for ref in refs]
        args, kwargs = tree_map(self._argument, (call.args, call.kwargs))
        made = LOWERINGS[call.op](types[0] if isinstance(call.result, Ref) else types, *args, **kwargs)
        for ref, expected, result in zip(refs, types, tree_leaves(made), strict=True):
            tensor = result if isinstance(result, Tensor) else Tensor(result)
            tensor = tensor.astype(expected.dtype, copy=False)
            if shape_of(tensor) != expected.shape:
                raise LeftToPyTorchError(f"{call.op} is not supported for these sizes")
            if call.is_inplace:
                write(args[0], read(tensor))
            else:  # only a view may share a handle's later writes
                self.tensors[ref] = tensor if call.op in VIEWS else wrap(read(tensor))

    @property
    def has_sizes(self) -> bool:
        """Whether the graph has symbols, which may instead be only numbers."""
        shapes = [value.shape for value in self.builder.inputs]
        return bool(symbols_in((*shapes, *(node.attrs for node in self.builder.nodes))))

    def updated(self) -> list[Ref]:
        """Batch norm's statistics are the only operands that a segment changes."""
        return [ref for ref in self.refs if read(self.tensors[ref]).data is not self.initial[ref]]

    def value_of(self, tensor: Tensor) -> Value:
        """Without a gradient if the tape saw none, whatever the graph's edges suggest."""
        data, edge = read(tensor)
        return self.value(data) if edge else self(stop_gradient, self.value(data))


def translate(nodes: Sequence[CapturedNode], narrowing: Mapping[Any, Any] | None = None) -> Translation:
    """`narrowing` has what to read in the place of some of Dynamo's symbols."""
    translation = Translation(narrowing or {})
    with translation.running():
        for each in nodes:
            translation.add(each)
    return translation
