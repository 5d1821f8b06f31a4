"""The interceptor that traces the body of a loop or a branch into a graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn, cast

import numpy as np

from stagejit.eager.draws import Draw
from stagejit.eager.dynamic import formula_of
from stagejit.eager.enclosure import Enclosure
from stagejit.eager.function_call import FunctionCall
from stagejit.eager.function_node import FunctionNode
from stagejit.eager.handle import read
from stagejit.eager.interception import Rewindable, innermost, intercepting
from stagejit.eager.tape import Edge, Leaf, TapeNode, Var, new_var, next_order, plain_apply
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError, user_line
from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.primitive import Attrs, Primitive
from stagejit.ir.types import Shape, Type
from stagejit.ops import draws
from stagejit.stages.loops.form import LENGTH, Feed, Scan
from stagejit.stages.modes.choice import choose_modes
from stagejit.stages.modes.nodes import BackwardPass
from stagejit.stages.modes.preparation import passes_in
from stagejit.stages.passes import inline_calls, remove_dead_code
from stagejit.tracing.draws import STATE_TYPE, StateSampler, has_portable_state, read_state, trial_sample
from stagejit.tracing.recorder import Recorder
from stagejit.tracing.tracer import Tracer


class _StandIn(TapeNode):
    """The tape's node for a carry or a row. It stands for all that the earlier iterations did to it."""

    __slots__ = ()

    has_own_value = True


class _OwnValues(GraphBuilder):
    """Knows which values are its own, and so which come from the graphs around it."""

    def __init__(self) -> None:
        super().__init__()
        self.own: set[Value] = set()

    def input(self, type: Type) -> Value:
        self.own.add(value := super().input(type))
        return value

    def emit(self, primitive: Primitive, operands: tuple[Value, ...], attrs: Attrs) -> Any:
        made = super().emit(primitive, operands, attrs)
        self.own.update(self.nodes[-1].outputs)
        return made


class BodyTracer(Enclosure, Recorder):
    """Whatever the body reads from outside is *captured*: it becomes an input, which is fixed for all iterations.

    Under `vmap` the graph is that of one example. The loop's node is batched when it is applied outside.

    refuse: raises, for a body that no graph can stand for. It is given the rest of a sentence about the body.
    like: has the attributes of the scan that will hold the body.
    """

    def __init__(self, refuse: Callable[[str], NoReturn], like: Scan) -> None:
        super().__init__()
        self.root = cast(Tracer, self.tracer)  # None for the function of a solver in eager code
        self._values = _OwnValues()
        self._start_graph(self._values, self.root.sizes if self.root else (), may_defer=False)
        self._refuse, self._start = refuse, next_order()
        self.repeats, self._may_draw_ahead = like.repeats, like.bound == LENGTH
        self.captured: list[Feed] = []  # each operand is a `Var` from outside
        # Each trace asks anew for the numbers that change from call to call. These are their formulas, by their ids.
        self.numbers: dict[int, Any] = {}
        self.ahead: dict[Rewindable, list[Feed]] = {}  # the draws to make beforehand, each with its input
        self.first_states: dict[Rewindable, Value] = {}
        self._first_draws: list[Node] = []  # those that were to be made beforehand, until the state was needed
        self._inputs: dict[tuple[int, Edge | None], Value] = {}
        self._examples: dict[Value, Callable[[], np.ndarray]] = {}  # what each input is in the first run
        self._draw_count = 0
        self.reads_flags = False  # whether the graph may depend on which tensors require grad
        self.is_repeat = False  # whether this body, or one around it, has been traced before

    def _input(self, type: Type, example: Callable[[], np.ndarray]) -> Value:
        value = self.builder.input(type)
        self._examples[value] = example
        if type.dtype.kind != "f":
            self._inert.add(value)
        return value

    def stand_in(self, first: Var, requires_grad: bool, is_row: bool = False) -> Var:
        """The value that the body gets for a carry that starts as `first`, or for a row of that array."""
        index = (0, ...) if is_row else ...
        value = self._input(Type(first.dtype, first.shape[is_row:]), lambda: self.parent.concrete(first.data)[index])
        return new_var((value, (_StandIn(()), 0) if requires_grad else None))

    def finish(self, outputs: Sequence[Var]) -> Graph:
        """The graph as it was traced. Its last outputs are the `states`."""
        values = [*(self.value(self._inside(*x)) for x in outputs), *self.states.values()]
        # Each trace of an inner body asks for numbers of its own, and only the one that was kept uses them.
        used = {*values, *(x for node in self.builder.nodes for x in node.operands)}
        for feed in [x for x in self.captured if id(x.operand.data) in self.numbers and x.input not in used]:
            self.captured = [x for x in self.captured if x is not feed]
            self.builder.inputs.remove(feed.input)
        return Graph(tuple(self.builder.inputs), (*self._first_draws, *self.builder.nodes), tuple(values))

    def with_chosen_modes(self, graph: Graph) -> Graph:
        """The finished graph, with its inner gradients in the cheaper mode. An equal body reuses that choice."""
        if not passes_in(graph):
            return inline_calls(graph)
        chosen, builder = self.root.chosen_bodies, GraphBuilder(inputs=graph.inputs)
        with intercepting(None):
            if graph.fingerprint not in chosen:
                sources = [x for x in graph.inputs if x.dtype.kind == "f"]
                chosen[graph.fingerprint] = choose_modes(graph, sources, self.root.optimize)
            self.root.notes += chosen[graph.fingerprint].notes
            return builder.finish(builder.inline(inline_calls(chosen[graph.fingerprint].graph), graph.inputs))

    # Values from outside

    def _is_outside(self, data: Any, edge: Edge | None = None) -> bool:
        if isinstance(data, Value):
            return data not in self._values.own and not isinstance(data, Constant)
        if isinstance(data, np.ndarray | int | float):  # a constant, unless it is a leaf out there
            return edge is not None and edge[0].order < self._start
        return True  # an example of a `vmap`, or an array on a device

    def _inside(self, data: Any, edge: Edge | None = None) -> Any:
        """The data as the body's graph has it. Without its edge, it is the same input as it was with one."""
        if not self._is_outside(data, edge):
            return data
        if (id(data), edge) not in self._inputs:
            value = self._input(Type(data.dtype, data.shape), partial(self.parent.concrete, data))
            self._inputs[id(data), edge] = self._inputs[id(data), None] = value
            self.captured.append(Feed(new_var((data, edge)), value))
            # The tape may reach it by a way round outside, which the body's graph doesn't show.
            self._gradient_recorder.ambiguous.add(value)
        return self._inputs[id(data), edge]

    def seen_inside(self, var: Var) -> Var:
        return new_var((self._inside(*var), var.edge))

    def value(self, data: Any) -> Value:
        return super().value(self._inside(data))

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        return super().__call__(primitive, *map(self._inside, operands), **attrs)

    def apply_recorded(self, primitive: Primitive, operands: Sequence[Any], datas: Sequence[Any], attrs: Attrs) -> Any:
        inside = [self._inside(data, x.edge if type(x) is Var else None) for x, data in zip(operands, datas)]
        return super().__call__(primitive, *inside, **attrs)

    def distinct(self, data: Any) -> Any:
        return super().distinct(self._inside(data))

    def link_function(self, call: FunctionCall, node: FunctionNode | None, datas: dict[int, Any]) -> dict[int, Any]:
        for argument in call.args:  # the traced backward sees only their data
            if isinstance(argument, Tensor):
                self._inside(*read(argument))
        return super().link_function(call, node, datas)

    def device_of(self, var: Var) -> str:
        return self.root.device_of(var)

    def moved(self, var: Var, device: str) -> Any:
        self.root.moved(var, device)

    def refuse_write(self) -> NoReturn:
        self._refuse("writes to a tensor from outside it; carry that tensor instead")

    def refuse_grad(self) -> NoReturn:
        self._refuse("sets the .grad of a tensor from outside it; use sj.func.grad")

    def escape_error(self) -> TracingError:
        if innermost().is_within(self.root):
            self._refuse("keeps a tensor that it made, in a list or on an object; return that tensor instead")
        return self.root.escape_error()

    # Gradients

    def note_backward(self, reached: Collection[TapeNode], targets: Collection[Edge] | None) -> None:
        meets_stand_in = any(type(node) is _StandIn for node in reached)
        if targets is None:
            if meets_stand_in or any(isinstance(node, Leaf) and node.order < self._start for node in reached):
                self._refuse("calls backward() on what depends on tensors from outside it; use sj.func.grad")
        elif any(node.order < self._start for node, _ in targets):
            if meets_stand_in:
                self._refuse(
                    "takes a gradient by a tensor from outside it, which goes back through the earlier iterations; "
                    "for that of this iteration alone, use sj.func.grad"
                )
            self.parent.note_backward(reached, targets)
        self.note_requires_grad_read()

    def note_requires_grad_read(self) -> None:
        self.reads_flags = True
        self.parent.note_requires_grad_read()

    def mark_gradients(self, gradients: Sequence[Var], backward: BackwardPass) -> list[Any]:
        gradients, *parts = ([*map(self.seen_inside, each)] for each in (gradients, *backward[:3]))
        return super().mark_gradients(gradients, BackwardPass(parts[0], parts[1], parts[2], backward.axis))

    # Values that pass to or from Python

    def concrete(self, data: Any) -> np.ndarray:
        data = self._inside(data)
        while self._examples:
            value, example = self._examples.popitem()
            self._evaluator.known[value] = example()
        return super().concrete(data)

    def observe(self, data: Any) -> np.ndarray:
        """Python may read only what is the same in every iteration. That is then computed, and guarded, outside."""
        inputs, value = tuple(x.input for x in self.captured), self.value(data)
        graph = remove_dead_code(Graph(inputs, tuple(self.builder.nodes), (value,)))
        known = {*inputs, *(x for node in graph.nodes for x in node.outputs)}
        read_values = (value, *(x for node in graph.nodes for x in node.operands))
        if not all(x in known or isinstance(x, Constant) for x in read_values):
            self._refuse(
                f"reads a tensor's value in Python at {user_line()}; use sj.func.cond or np.where in place of an `if`, "
                "and sj.tensor(array)[i] in place of an ndarray's item"
            )
        with self.outside():
            (outside,) = apply_graph(plain_apply(), inline_calls(graph), [x.operand.data for x in self.captured])
            return outside if isinstance(outside, np.ndarray) else self.parent.observe(outside)

    def is_captured_constant(self, data: Any) -> bool:
        if not (isinstance(data, Value) and data in self._values.own):
            return self.parent.is_captured_constant(data)
        outer = {x.input: x.operand.data for x in self.captured}
        return all(x in outer and self.parent.is_captured_constant(outer[x]) for x in self._inputs_behind(data))

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Any:
        if generator is not None:
            self._refuse("makes or seeds a random generator; do that before it")
        data = self.parent.host_input(function, arguments, shape)
        self.numbers[id(data)] = function, formula_of(arguments)
        return self._inside(data)

    # Random draws

    def draw(self, draw: Draw) -> Tensor:
        self._draw_count += 1
        if draw.generator in self.states or not self._may_draw_ahead:
            return self._draw_in_graph(draw)
        sample = trial_sample(draw)
        value = self._input(Type(sample.dtype, draw.shape), lambda: sample)
        self._inert.add(value)
        self.ahead.setdefault(draw.generator, []).append(Feed(draw, value))
        return wrap(new_var((value, None)))

    def state_of(self, generator: Rewindable) -> Any:
        if generator not in self.states:
            if self.is_mapped or not has_portable_state(generator):
                where = "under vmap" if self.is_mapped else "from a generator that isn't NumPy's default kind"
                self._refuse(f"draws random numbers {where}, as often as the data decide; draw them outside it")
            state = self.first_states[generator] = self._input(STATE_TYPE, partial(read_state, generator))
            for earlier, sample in self.ahead.pop(generator, ()):
                attrs = {"sampler": StateSampler.of(earlier, sample.dtype)}
                self._first_draws.append(Node(draws.draw, (state,), attrs, (sample, Value(STATE_TYPE))))
                self.builder.inputs.remove(sample)
                self._values.own.add(state := self._first_draws[-1].outputs[1])
                self._examples[state] = partial(read_state, generator)
            self.states[generator] = state
        return self.states[generator]

    def changes_so_far(self) -> Any:
        written = compress(self._initial, [read(x).data is not data for x, data in self._initial.items()])
        return [id(read(x).data) for x in written], self._draw_count
