"""What the tracers of a whole call and of a loop's body share: each adds the tape's operations to a graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stagejit.devices import to_host
from stagejit.eager.context import SCOPE
from stagejit.eager.draws import Draw
from stagejit.eager.function_call import FunctionCall
from stagejit.eager.function_node import FunctionNode
from stagejit.eager.interception import Interceptor, Rewindable
from stagejit.eager.tape import Var, new_var
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import user_line
from stagejit.ir.evaluation import evaluate, evaluate_node
from stagejit.ir.graph import Constant, GraphBuilder, Origin, Value
from stagejit.ir.interpreter import Interpreter
from stagejit.ir.primitive import Family, Primitive, with_typed_numbers
from stagejit.ir.sizes import symbols_in
from stagejit.ops import draws
from stagejit.ops.arithmetic import copy, stop_gradient
from stagejit.ops.shaping import broadcast
from stagejit.stages.modes.nodes import BackwardPass
from stagejit.tracing.custom_backward import link_traced_backward
from stagejit.tracing.draws import StateSampler, trial_sample
from stagejit.tracing.gradients import GradientRecorder


class Recorder(Interceptor):
    """Nothing is computed unless Python asks for a value."""

    def _start_graph(self, builder: GraphBuilder, sizes: Sequence[int], may_defer: bool) -> None:
        """`sizes` has the value of each symbol in this call."""
        self.builder = builder
        self.observed: dict[Value, tuple[np.ndarray, str]] = {}  # what Python read from each value, and at which line
        self.states: dict[Rewindable, Any] = {}  # of the generators that the graph itself draws from
        self._stops: dict[Value, Value] = {}  # the result of `stop_gradient` on each value
        self._inert: set[Value] = set()  # no gradient can reach an input from these
        self._evaluator = Interpreter(partial(evaluate_node, sizes=sizes))  # gives the values of this call
        self._evaluated = 0
        self._gradient_recorder = GradientRecorder(builder, self._inert, may_defer)

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        is_concrete = not any(isinstance(x, Value) for x in operands)
        if is_concrete and primitive.family not in (Family.CALL, Family.CONTROL) and not symbols_in(attrs):
            return evaluate(primitive, *operands, **attrs)
        self.builder.origin = Origin(SCOPE.get(), user_line())
        if primitive is stop_gradient:
            return self._stopped(operands[0])
        if not all(isinstance(x, Value) for x in operands):
            operands = tuple(map(self.value, with_typed_numbers(operands)))
        result = self.builder.emit(primitive, operands, attrs)
        self._note_progress()
        if primitive.derivative is None or all(x in self._inert for x in operands):
            self._inert.update(self.builder.nodes[-1].outputs)
        return result

    def _note_progress(self) -> None:
        """The graph has one more node."""

    def _inputs_behind(self, value: Value) -> set[Value]:
        """The inputs of the graph that the value is computed from."""
        sources = {value}
        for node in reversed(self.builder.nodes):
            if not sources.isdisjoint(node.outputs):
                sources = sources.difference(node.outputs).union(node.operands)
        return {x for x in sources if not isinstance(x, Constant)}

    def _stopped(self, value: Value) -> Value:
        if value not in self._inert and value not in self._stops:
            self._stops[value] = self.builder(stop_gradient, value)
            self._inert.add(self._stops[value])
        return self._stops.get(value, value)

    def value(self, data: Any) -> Value:
        """The data as a value of the graph. An array is copied into a constant, or broadcast if it is uniform."""
        if isinstance(data, Value):
            return data
        bits = data.view(f"u{data.itemsize}") if data.size > 1 and data.dtype.kind != "O" else None
        if bits is not None and bits.min() == bits.max():
            value = self.builder(broadcast, np.array(data.flat[0]), shape=data.shape)
        else:
            value = Constant(np.array(data, order="C"))
        self._inert.add(value)
        return value

    def concrete(self, data: Any) -> np.ndarray:
        for node in self.builder.nodes[self._evaluated :]:
            self._evaluator.advance(node)
            self._evaluated += 1
        return to_host(*self._evaluator.read([data])) if isinstance(data, Value) else data

    # Effects

    def changes_so_far(self) -> Any:
        """A summary that differs once a tensor from outside is written to, or a generator is drawn from."""
        raise NotImplementedError

    def state_of(self, generator: Rewindable) -> Any:
        """The generator's state as a value. From here on, the graph itself makes the generator's draws."""
        raise NotImplementedError

    def _draw_in_graph(self, draw: Draw) -> Tensor:
        sampler = StateSampler.of(draw, trial_sample(draw).dtype)
        sample, self.states[draw.generator] = self(draws.draw, self.state_of(draw.generator), sampler=sampler)
        return wrap(new_var((sample, None)))

    # Calls of an `sj.Function`

    def apply_function(self, call: FunctionCall) -> Any:
        return call.run_inline_if_traceable(self)

    def link_function(self, call: FunctionCall, node: FunctionNode | None, datas: dict[int, Any]) -> dict[int, Any]:
        return link_traced_backward(self, call, node, datas)

    # Gradients

    def distinct(self, data: Any) -> Any:
        """The new value is never inert, so that the graph shows wherever the tape stops the leaf's gradient."""
        if not isinstance(data, Value):
            return data
        self.builder.origin = Origin(SCOPE.get(), user_line())
        return self.builder(copy, data)

    def mark_gradients(self, gradients: Sequence[Var], backward: BackwardPass) -> list[Any]:
        return self._gradient_recorder.marked([x.data for x in gradients], self._in_graph(backward))

    def _in_graph(self, backward: BackwardPass) -> BackwardPass:
        self.builder.origin = Origin(SCOPE.get(), user_line())
        outputs, cotangents = ([self.value(x.data) for x in each] for each in (backward.outputs, backward.cotangents))
        return BackwardPass([x.data for x in backward.targets], outputs, cotangents, backward.axis)
