"""The interceptor that records the tape's operations as a graph, along with what a replay must check and repeat."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from stagejit.devices import HOST, device_of
from stagejit.eager.draws import Draw
from stagejit.eager.dynamic import Formula, NeedsFixedError, current, formula_of
from stagejit.eager.handle import read
from stagejit.eager.interception import Rewindable
from stagejit.eager.tape import Edge, Leaf, TapeNode, Var, new_var
from stagejit.eager.tensor import UNREAD, Tensor, as_supported_array, wrap
from stagejit.errors import TracingError, user_line
from stagejit.ir.graph import GraphBuilder, Node, Value
from stagejit.ir.sizes import Size, substitute, symbol, symbols_in
from stagejit.ir.types import Shape, Type
from stagejit.stages.modes.choice import Chosen
from stagejit.stages.modes.nodes import BackwardPass, CannotDeferError
from stagejit.tracing.custom_backward import may_inline_functions
from stagejit.tracing.draws import STATE_TYPE, read_state
from stagejit.tracing.effects import Assumption, InnerGradient
from stagejit.tracing.recorder import Recorder
from stagejit.tracing.records import Input, NeedsEagerError

Progress = Callable[[Sequence[Node]], None]  # called with the nodes so far, at intervals during a long trace
_NODES_PER_REPORT = 1024


class _Boundary(Leaf):
    """The tape's node for an operand that requires grad. It stands for the operand's whole history before the call.

    A backward pass in the trace stops here, as at a leaf. Unlike a real leaf, its tensor may be written to.
    """

    __slots__ = ()

    def __init__(self, proxy: Tensor) -> None:
        super().__init__(proxy)
        self.order = -1


@dataclass
class Operand:
    """An array argument, or a tensor that the function captures.

    outer: the caller's tensor or ndarray.
    edge: its edge on the caller's tape.
    proxy: the tensor that stands for it in the trace.
    initial: the proxy's value before any write.
    initial_grad: the proxy's `.grad` before any write, once the function has read it.
    """

    outer: Any
    edge: Edge | None
    proxy: Tensor
    initial: Var
    initial_grad: Any = UNREAD


def _require_fixed(shape: Shape) -> None:
    if symbols_in(shape):
        raise NeedsFixedError(Formula(tuple, shape))


class Tracer(Recorder):
    """Builds the graph for one call."""

    in_compiled_function = True

    def __init__(self, report: Progress | None = None, *, may_defer: bool = False, optimize: bool = True) -> None:
        super().__init__()
        self.tracer, self.inlines_functions = self, may_inline_functions()
        self._report, self.optimize = report, optimize
        self.notes: list[str] = []  # for the user, about the loops
        self.chosen_bodies: dict[Any, Chosen] = {}  # the modes in loops' bodies, by their fingerprints
        self.first_frame = id(sys._getframe(1))
        self.may_share_calls = may_defer
        self.calls: dict[object, Any] = {}  # the history of each compiled function's calls (see `shared_calls.py`)
        self.feeding_results: dict[Edge, Value] = {}  # those of a shared call from which its others are computed
        self.device = HOST  # until an operand on another device is added
        self.operands: list[Operand] = []
        self.inputs: list[Input] = []
        self.started: list[int] = []  # the positions of the operands that the function made require grad
        self.gradients: list[InnerGradient] = []  # the backward passes that the function ran
        self.runs_backward = False  # whether the graph may depend on which operands require grad
        self.leaves_trace = False  # whether a backward pass would have to go on through an operand's history
        self.positions: dict[Tensor, int] = {}  # of each proxy among the operands
        self.sizes: list[int] = []  # the value of each symbol in this call
        self.assumptions: list[Assumption] = []
        self.formulas: list[Formula] = []
        self.generators: dict[Rewindable, Any] = {}  # those drawn from, with their states before the call
        self._captured: dict[Tensor, Tensor] = {}  # the proxy of each captured tensor
        self._boundaries: dict[Any, Edge] = {}
        self._inputs_by_key: dict[Any, list[Value]] = {}
        self._start_graph(GraphBuilder(), self.sizes, may_defer)

    def _note_progress(self) -> None:
        if self._report and len(self.builder.nodes) % _NODES_PER_REPORT == 0:
            self._report(self.builder.nodes)

    def device_of(self, var: Var) -> str:
        """All of a trace runs on one device."""
        return self.device

    def moved(self, var: Var, device: str) -> NoReturn:
        raise TracingError(f"a compiled function runs on one device, here {self.device}; move the tensor outside of it")

    # Values that Python asks for

    def observe(self, data: Value) -> np.ndarray:
        _require_fixed(data.shape)
        array = self.concrete(data).copy()
        self.observed.setdefault(self._stopped(data), (array, user_line()))
        return array

    def is_captured_constant(self, data: Any) -> bool:
        if not isinstance(data, Value):
            return False
        captured = [self.operands[self.positions[proxy]].initial for proxy in self._captured.values()]
        return self._inputs_behind(data) <= {x.data for x in captured if x.edge is None}

    # Sizes, numbers and draws

    def symbolic(self, size: int) -> Any:
        """The symbol for a size that varies. Equal sizes share one, and each replay checks that they still are."""
        if size not in self.sizes:
            self.sizes.append(size)
        return symbol(self.sizes.index(size))

    def current(self, value: Any) -> Any:
        return substitute(value, self.sizes) if self.sizes else value

    def assume(self, formula: Formula, holds: bool) -> None:
        # Shape checks repeat the same comparison many times in a row, so only the recent guards are searched.
        if not (isinstance(formula.operands[0], Size) and any(x.formula == formula for x in self.assumptions[-64:])):
            self.assumptions.append(Assumption(formula, holds, user_line()))

    def note_formula(self, formula: Formula) -> None:
        self.formulas.append(formula)

    def is_positive(self, size: Size) -> bool:
        self.assume(Formula(operator.gt, (size, 0)), holds := self.current(size) > 0)
        return holds

    def refuse(self, size: Size) -> NoReturn:
        raise NeedsFixedError(size)

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Value:
        if generator in self.states:
            raise NeedsEagerError("it seeds a generator from which a while_loop or a cond has drawn")
        if generator is not None and generator not in self.generators:
            self.generators[generator] = generator.get_state()
        plain = current(arguments)
        with self.outside():
            array = function(*plain)
        value = self.builder.input(Type(array.dtype, shape))
        self.inputs.append(Input(None, formula=Formula(function, tuple(map(formula_of, arguments)))))
        self._evaluator.known[value] = array
        self._inert.add(value)
        return value

    def draw(self, draw: Draw) -> Tensor:
        return self._draw_in_graph(draw) if draw.generator in self.states else draw.made()

    def state_of(self, generator: Rewindable) -> Any:
        if generator not in self.states:
            self.states[generator] = self.host_input(read_state, (generator,), STATE_TYPE.shape, generator)
        return self.states[generator]

    def changes_so_far(self) -> Any:
        written = [id(var.data) for x in self.operands if (var := read(x.proxy)) is not x.initial]
        return written, [repr(generator.get_state()) for generator in self.generators], [*self.states.values()]

    def effects_so_far(self) -> list[Any]:
        draws = [x for x in self.inputs if x.formula is not None and x.formula.function is not np.array]
        draws += self.states.values()
        return [*draws, *(data for x in self.operands if (data := read(x.proxy).data) is not x.initial.data)]

    # Operands

    def _input(self, position: int, array: np.ndarray, shape: Shape, key: Any, proxy: Tensor) -> Var:
        """Adds an input of the graph, which requires grad unless `key` is None.

        Inputs with the same key share an edge, so an inner backward pass sees a tensor that is passed twice as one.
        """
        value = self.builder.input(Type(array.dtype, shape))
        self.inputs.append(Input(position, key is not None))
        self._evaluator.known[value] = array
        if key is not None:
            same = self._inputs_by_key.setdefault(key, [])
            same.append(value)
            self._gradient_recorder.ambiguous.update(same if len(same) > 1 else ())
        if key is not None and key not in self._boundaries:
            self._boundaries[key] = (_Boundary(proxy), 0)
        return new_var((value, self._boundaries.get(key)))

    def add_operand(self, outer: Any, varying_axes: Collection[int | None] = ()) -> Tensor:
        with self.outside():
            array, edge = read(outer) if isinstance(outer, Tensor) else (as_supported_array(outer), None)
        self.device = device_of(array) if self.device == HOST else self.device
        shape = tuple(self.symbolic(n) if axis in varying_axes and n > 1 else n for axis, n in enumerate(array.shape))
        proxy, position = wrap(new_var((array, None))), len(self.operands)
        proxy._var = self._input(position, array, shape, edge, proxy)
        proxy._grad = UNREAD if isinstance(outer, Tensor) else None
        if hasattr(outer, "_is_parameter"):
            proxy._is_parameter = True
        self.positions[proxy] = position
        self.operands.append(Operand(outer, edge, proxy, proxy._var))
        return proxy

    def add_keyed_operand(self, tensor: Tensor) -> Tensor:
        """Adds an argument that a dict or a set holds. The function gets the tensor itself, so that lookups work."""
        self._captured.setdefault(tensor, self.add_operand(tensor))
        return tensor

    def proxy(self, tensor: Tensor) -> Tensor:
        if tensor not in self._captured:
            self._captured[tensor] = self.add_operand(tensor)
        return self._captured[tensor]

    def is_proxy(self, tensor: Tensor) -> bool:
        return tensor in self.positions

    def read_grad(self, proxy: Tensor) -> Tensor | None:
        operand = self.operands[self.positions[proxy]]
        outer = operand.outer._grad
        if outer is not None:
            _require_fixed(operand.initial.shape)
        operand.initial_grad = None if outer is None else self.proxy(outer)
        return operand.initial_grad

    def start_gradient(self, proxy: Tensor) -> None:
        position = self.positions[proxy]
        operand = self.operands[position]
        if proxy._var is not operand.initial:
            raise TracingError("a compiled function can't make an input require grad after writing to it")
        if isinstance(operand.outer, Tensor):
            # The operand gets a second input, since what was already computed from the first must have no gradient.
            first = operand.initial.data
            proxy._var = self._input(position, self._evaluator.known[first], first.shape, position, proxy)
            self.started.append(position)
        else:
            proxy._var = new_var((self.distinct(proxy._var.data), (Leaf(proxy), 0)))
        operand.initial = proxy._var

    def may_defer(self, backward: BackwardPass, is_forced: bool) -> bool:
        return self._gradient_recorder.may_defer(self._in_graph(backward), is_forced)

    def deferred(self, backward: BackwardPass) -> Sequence[Any]:
        return self._gradient_recorder.deferred(self._in_graph(backward))

    def note_requires_grad_read(self) -> None:
        self.runs_backward = True

    def note_backward(self, reached: Collection[TapeNode], targets: Collection[Edge] | None) -> None:
        if not self.feeding_results.keys().isdisjoint(targets or ()):
            raise CannotDeferError
        self.runs_backward = True
        edges = {index: edge for index, x in enumerate(self.operands) if x.edge and (edge := x.initial.edge)}
        gradient = InnerGradient(
            frozenset(index for index, edge in edges.items() if edge[0] in reached),
            None if targets is None else frozenset(index for index, edge in edges.items() if edge in targets),
        )
        if (gradient.reached if targets is None else gradient.targets) and gradient not in self.gradients:
            self.gradients.append(gradient)
            self.leaves_trace |= gradient.leaves_trace([x.edge for x in self.operands])
