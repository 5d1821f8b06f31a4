"""Translates captured ATen operators into one of our graphs, by running their lowerings under our tracer."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import sympy
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from stagejit.eager.complex_tensor import ComplexTensor, datas_of, is_complex, part_dtype, real_tensors
from stagejit.eager.context import GradMode, enable_grad
from stagejit.eager.dynamic import Argument, Dynamic, NeedsFixedError, for_user
from stagejit.eager.handle import read, write
from stagejit.eager.interception import intercepting
from stagejit.eager.tape import new_var
from stagejit.eager.tensor import Tensor, shape_of, wrap
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.layouts import is_contiguous
from stagejit.interop.torch.operators import DRAWS, DTYPES, LOWERINGS, VIEWS
from stagejit.interop.torch.operators.table import COMPLEX_DTYPES, COMPLEX_LOWERINGS, COPIED_VIEWS, READING_LAYOUT
from stagejit.interop.torch.records import CPU, SYMBOLIC, Call, CapturedNode, Ref, example_size, refs_in
from stagejit.ir.graph import Graph, Value
from stagejit.ir.sizes import symbol, symbols_in
from stagejit.ir.types import Type
from stagejit.modes import errstate
from stagejit.ops.arithmetic import stop_gradient
from stagejit.tracing.tracer import Tracer

_OPERATORS = {FloorDiv: operator.floordiv, Mod: operator.mod, PythonMod: operator.mod}
_DTYPES = DTYPES | COMPLEX_DTYPES


def own_tensor(tensor: Tensor) -> Tensor:
    """A tensor with the same value and the same place on the tape, which later writes to `tensor` don't reach."""
    parts = [wrap(read(part)) for part in real_tensors(tensor)]
    return ComplexTensor.of(*parts) if parts[1:] else parts[0]


def overwrite(target: Tensor, new: Tensor) -> None:
    for part, var in zip(real_tensors(target), list(map(read, real_tensors(new))), strict=True):
        write(part, var)


def _has_edge(tensor: Tensor) -> bool:
    return any(read(part).edge for part in real_tensors(tensor))


def _known_divisor(size: Any, shape_env: Any) -> Any:
    """The greatest divisor of `size` that Dynamo guards, as it guards 3 after `view(-1, 3)`, or else 1.

    Our sizes are polynomials, in which `3 * (n // 3)` is not `n`. So our symbol stands for the quotient.
    """
    divisors = [x.args[1] for x in shape_env.divisible if x.args[0] == size and size not in x.args[1].free_symbols]
    divisors = [shape_env.replace(x) for x in divisors]
    divisors.append(sympy.Integer(math.lcm(*[int(x) for x in divisors if x.is_Integer])))
    usable = [x for x in divisors if 2 * example_size(x, shape_env) <= example_size(size, shape_env)]
    return max(usable, key=lambda x: (example_size(x, shape_env), str(x)), default=sympy.Integer(1))


class Translation(Tracer):
    """A trace whose operands have types but no data. Its symbols and numbers stand for expressions in Dynamo's."""

    def __init__(self, narrowing: Mapping[Any, Any], may_defer: bool = False) -> None:
        super().__init__(may_defer=may_defer)
        self._narrowing = narrowing
        self.symbols: list[Any] = []  # for each of our symbolic sizes, the expression that it stands for
        self.numbers: list[Any] = []  # the other symbolic numbers, which become arguments of the stage
        self.refs: list[Ref] = []  # the operands, in order
        self.tensors: dict[Ref, Tensor] = {}
        self.initial: dict[Ref, Value] = {}  # each operand's value before any write
        self.draws: dict[Ref, Call] = {}  # the operands that PyTorch's generator makes, in order
        self._copied: set[int] = set()  # the storages of which it has taken one of the `COPIED_VIEWS`

    def concrete(self, data: Any) -> NoReturn:
        raise LeftToPyTorchError("it needs the values of a tensor")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with intercepting(self), enable_grad(), errstate(all="ignore"):
                yield
        except NeedsFixedError:
            raise LeftToPyTorchError("it needs a fixed size or number where one changes") from None

    def size(self, value: Any) -> Any:
        """One of PyTorch's sizes, as an int or one of our symbolic sizes."""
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
            for other in expression.args:  # this makes Dynamo guard the choice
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
        return Type(_DTYPES[ref.dtype], tuple(map(self.size, ref.shape)))

    def _number(self, value: Any) -> Any:
        expression = self._expression(value)
        if isinstance(value, torch.SymInt):
            try:
                return for_user(self.size(value))
            except (LeftToPyTorchError, TypeError):
                pass  # it can't serve as a size, but it can still be a number in arithmetic
        if not expression.free_symbols:
            return value.node.pytype(expression)
        self.numbers.append(value)
        hint = value.node.hint
        return Dynamic(value.node.pytype(1 if hint is None else hint), Argument(len(self.numbers) - 1))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Ref):
            return self.tensors[value]
        if isinstance(value, torch.Tensor):
            return Tensor(np.array(value.tolist(), _DTYPES[value.dtype]).reshape(value.shape))
        return self._number(value) if isinstance(value, SYMBOLIC) else value

    def _add_operand(self, ref: Ref, requires_grad: bool) -> None:
        self.tensors[ref] = self._new_input(len(self.refs), ref, requires_grad)
        self.initial[ref] = datas_of(self.tensors[ref])[0]
        self.refs.append(ref)

    def _new_input(self, position: int, ref: Ref, requires_grad: bool) -> Tensor:
        dtype, shape = self.type_of(ref)
        if ref.dtype.is_complex:
            dtype, shape = part_dtype(dtype), (*shape, 2)
        tensor = wrap(new_var((np.empty((), dtype), None)))
        tensor._var = self._input(position, tensor._var.data, shape, ref if requires_grad else None, tensor)
        return own_tensor(ComplexTensor.of(tensor[..., 0], tensor[..., 1])) if ref.dtype.is_complex else tensor

    def require_writable(self, refs: Sequence[Ref]) -> None:
        if any(ref.storage in self._copied for ref in refs):
            raise LeftToPyTorchError("it writes to a complex tensor that has a real or a conjugate view")

    def add(self, each: CapturedNode) -> None:
        """Traces one node, and checks that the same results require grad on our tape as on PyTorch's."""
        read_refs = set(refs_in([(call.args, call.kwargs) for call in each.calls]))
        for ref, requires_grad in each.operands.items():
            if ref in read_refs and ref not in self.tensors:
                self._add_operand(ref, requires_grad and each.grad_enabled)
        for call in each.calls:
            with GradMode(call.grad_enabled or not each.grad_enabled):
                (self._draw if call.op in DRAWS else self._apply)(call)
        for ref, requires_grad in each.results.items():
            if each.grad_enabled and ref in self.tensors and _has_edge(self.tensors[ref]) != requires_grad:
                raise LeftToPyTorchError("PyTorch tracks its gradient differently")

    def _draw(self, call: Call) -> None:
        """Makes the random numbers an operand of the stage."""
        is_tracked = call.is_inplace and self.tensors[call.args[0]].requires_grad
        is_plain = (
            call.result.device == CPU and not call.result.dtype.is_complex and call.result.storage not in self._copied
        )
        if is_tracked or not is_plain or call.kwargs.get("generator") is not None:
            raise LeftToPyTorchError(f"this use of {call.op} is not supported")
        drawn = replace(call.result, view_of=None)
        self._add_operand(drawn, False)
        self.draws[drawn] = call
        if call.is_inplace:
            write(self.tensors[call.args[0]], read(self.tensors[drawn]))
        else:
            self.tensors[call.result] = wrap(read(self.tensors[drawn]))

    def _apply(self, call: Call) -> None:
        if call.op in VIEWS and call.args[0] not in self.tensors:
            return  # after a write to a view, autograd takes the view of its base again, only for its own use
        if call.op not in LOWERINGS:
            raise LeftToPyTorchError(f"{call.op} is not supported")
        refs = refs_in(call.result)
        types = [self.type_of(ref) for ref in refs]
        args, kwargs = tree_map(self._argument, (call.args, call.kwargs))
        is_complex_call = any(x.dtype.kind == "c" for x in types) or any(map(is_complex, tree_leaves((args, kwargs))))
        if is_complex_call and call.op not in COMPLEX_LOWERINGS:
            raise LeftToPyTorchError(f"{call.op} is not supported on complex numbers")
        self.require_writable(refs_in(call.args[0]) if call.is_inplace else ())
        if call.op in COPIED_VIEWS:
            self._copied.add(call.args[0].storage)
        if call.op in READING_LAYOUT:
            kwargs = {**kwargs, "is_contiguous": is_contiguous(call.args[0].shape, call.args[0].strides)}
        lowering = (COMPLEX_LOWERINGS if is_complex_call else LOWERINGS)[call.op]
        made = lowering(types[0] if isinstance(call.result, Ref) else types, *args, **kwargs)
        for ref, expected, result in zip(refs, types, tree_leaves(made), strict=True):
            tensor = result if isinstance(result, Tensor) else Tensor(result)
            tensor = tensor.astype(expected.dtype, copy=False)
            if shape_of(tensor) != expected.shape:
                raise LeftToPyTorchError(f"{call.op} is not supported for these sizes")
            if call.is_inplace:
                overwrite(args[0], tensor)
            else:  # any result but a view gets a new tensor, so that later writes to an operand don't reach it
                self.tensors[ref] = tensor if call.op in VIEWS else own_tensor(tensor)

    @property
    def has_sizes(self) -> bool:
        """Whether any shape or attribute in the graph is symbolic. A symbol may be used only as a number instead."""
        shapes = [value.shape for value in self.builder.inputs]
        return bool(symbols_in((*shapes, *(node.attrs for node in self.builder.nodes))))

    def updated(self) -> list[Ref]:
        """The operands that the segment writes to. Only batch norm's running statistics can be among them."""
        return [ref for ref in self.refs if datas_of(self.tensors[ref])[0] is not self.initial[ref]]

    def graph(self, outputs: Sequence[Value]) -> Graph:
        return self.builder.finish(outputs)

    def value_of(self, tensor: Any) -> Value:
        """The tensor's value in the graph. If it doesn't require grad, a gradient stop makes that so in the graph."""
        tensor = np.stack(tensor._parts, -1) if is_complex(tensor) else tensor
        data, edge = read(tensor)
        return self.value(data) if edge else self(stop_gradient, self.value(data))


def translate(nodes: Sequence[CapturedNode], narrowing: Mapping[Any, Any] | None = None) -> Translation:
    """`narrowing` maps some of Dynamo's symbols to the numbers or other symbols that replace them."""
    translation = Translation(narrowing or {})
    with translation.running():
        for each in nodes:
            translation.add(each)
    return translation
