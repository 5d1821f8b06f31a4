"""Traces a loop, a branch or a checkpoint, and puts its `scan` node on the tape.

Everything here deals in flat lists of `Var`s. `func/control.py` takes the user's nested values apart.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple, NoReturn, cast

from stagejit.eager.dynamic import for_user
from stagejit.eager.interception import innermost, intercepting
from stagejit.eager.tape import Var, new_var, owned, record
from stagejit.eager.tensor import converted, number_as
from stagejit.errors import user_line
from stagejit.ir.graph import Graph, GraphBuilder, Node, Value
from stagejit.ir.types import INT64, Type
from stagejit.ops.arithmetic import not_
from stagejit.ops.calls import opaque
from stagejit.ops.shaping import filled
from stagejit.stages.activity import downstream
from stagejit.stages.loops import primitive as _declared  # noqa: F401  (a `Scan` finds its primitive by name)
from stagejit.stages.loops.chunks import in_chunks
from stagejit.stages.loops.form import COUNT, LENGTH, Carry, Draft, Feed, Scan
from stagejit.stages.loops.invariants import apply_with_invariants_outside
from stagejit.stages.passes import inline_calls, simplify
from stagejit.tracing.body import BodyTracer
from stagejit.tracing.draws import drawn_beforehand
from stagejit.tracing.local_state import LocalState
from stagejit.tracing.recorder import Recorder
from stagejit.tracing.records import CannotRollError

# From the carries and a row of each sliced array to the next carries and a row for each stack.
Step = Callable[[Sequence[Var], Sequence[Var]], tuple[Sequence[Var], Sequence[Var]]]

_NO_GRAPH = Graph((), (), ())
_MOST_PEELED = 4


class MustUnrollError(Exception):
    """The body calls back into Python, so each iteration needs nodes of its own. Tracing it has changed nothing."""


class MustPeelError(Exception):
    """The first iteration does something else than the later ones, so it must run ahead of the loop."""


class TracedBody(NamedTuple):
    """The graph's first inputs stand for the carries and the rows. Its first outputs are those of the step."""

    tracer: BodyTracer
    graph: Graph
    carries: Sequence[Var]
    rows: Sequence[Var]
    without_grad: Collection[Value]  # among the inputs that aren't carries

    @property
    def captured(self) -> list[Any]:
        ids = [id(x.operand.data) for x in self.tracer.captured]
        return list(map(self.tracer.numbers.get, ids, ids))

    @property
    def identity(self) -> Any:
        """Equal for two traces that compute the same. Calls of a `Function` can be compared only by name."""
        return str(self.graph) if self.opaque_node else self.graph.fingerprint, self.captured

    @property
    def opaque_node(self) -> Node | None:
        return next((node for node in self.tracer.builder.nodes if node.primitive is opaque), None)


def _as_it_runs(body: TracedBody, flags: Sequence[bool]) -> Any:
    """What the body computes if its carries require grad as `flags` say, in a form that can be compared.

    Stopping the gradient of a value that has none does nothing, so such nodes are left out.
    """
    graph, carries = inline_calls(body.graph), len(flags)
    sources = [*compress(graph.inputs, flags), *(x for x in graph.inputs[carries:] if x not in body.without_grad)]
    active, builder = downstream(graph, sources), GraphBuilder(inputs=graph.inputs)

    def step(node: Node, operands: list[Value]) -> Sequence[Value]:
        is_idle = node.primitive.is_identity or (node.primitive.stops_gradient and node.operands[0] not in active)
        return operands if is_idle else builder.keep(node, operands)

    with intercepting(None):
        return simplify(builder.finish(builder.inline(graph, graph.inputs, step)), pinned=()).fingerprint, body.captured


class Construct:
    """One call of a control-flow function, in a trace. `given` are the user's functions, and any arguments for them."""

    def __init__(self, name: str, *given: Any) -> None:
        self._name, self._line, self._is_traced = name, user_line(), False
        self._given, self._peeled = given, 0

    def refuse(self, what: str) -> NoReturn:
        raise CannotRollError(f"the body of the {self._name} at {self._line} {what}")

    def _refuse_state(self) -> NoReturn:
        self.refuse("changes a Python variable or object, but isn't traced for each run; carry that state instead")

    def trace(
        self, step: Step, firsts: Sequence[Var], flags: Sequence[bool], arrays: Sequence[Var], like: Scan
    ) -> TracedBody:
        """Traces one run. `flags` say which of the carries require grad.

        The first run may change Python's state if it is sure to happen, and no later run would change anything or
        compute something else. Filling a cache is such a change.
        """
        may_change = like.bound == LENGTH and not self._is_traced
        tracer = BodyTracer(self.refuse, like)
        tracer.is_repeat, self._is_traced = (self._is_traced and like.repeats) or _is_repeat(), True
        state = LocalState(tracer.root.first_frame, self._given)
        with intercepting(tracer), tracer:
            stand_ins = list(map(tracer.stand_in, firsts, flags))
            given = [tracer.stand_in(x, x.edge is not None, is_row=True) for x in arrays]
            carries, rows = step(stand_ins, given)
            graph = tracer.finish([*carries, *rows])
        without_grad = {
            *(x.data for x in given if not x.edge),
            *(x.input for x in tracer.captured if not x.operand.edge),
        }
        body = TracedBody(tracer, graph, carries, rows, without_grad)
        if state.has_changed() and (
            not may_change
            or body.opaque_node  # it will run once more, as Python's own
            or (like.repeats and self.trace(step, firsts, flags, arrays, like).identity != body.identity)
        ):
            self._refuse_state()
        return body

    def check_is_closed(self, body: TracedBody) -> None:
        if node := body.opaque_node:
            reason = f"it calls the Function {node.attrs['callback']}, which isn't marked @sj.traceable"
            body.tracer.root.notes.append(f"the {self._name} at {self._line} runs as Python's own, since {reason}")
            raise MustUnrollError

    def loop(self, step: Step, firsts: Sequence[Var], arrays: Sequence[Var], like: Scan) -> Sequence[Var]:
        """The last carries and the stacks. The step may change a carry's dtype, but only a few times.

        A body can see whether its carries require grad, and an iteration may change that. So the body is traced for
        each way in which they do. The loop takes the trace in which all do that ever do, if that can stand for the
        others. One more trace then shows whether the body keeps state in Python.
        """
        bodies: dict[tuple[bool, ...], TracedBody] = {}
        flags = first_flags = tuple(x.edge is not None for x in firsts)
        while flags not in bodies:
            body = bodies[flags] = self.trace(step, firsts, flags, arrays, like)
            flags = tuple(x.edge is not None for x in body.carries)
            if [x.dtype for x in firsts] != [x.dtype for x in body.carries]:
                firsts = [converted(x, last.dtype) for x, last in zip(firsts, body.carries)]
                bodies, flags = {}, first_flags
        settled = tuple(map(any, zip(*bodies)))
        body = bodies.get(settled) or self.trace(step, firsts, settled, arrays, like)
        if not _is_repeat() and self.trace(step, firsts, settled, arrays, like).identity != body.identity:
            self._refuse_state()
        self.check_is_closed(body)
        for flags, other in bodies.items():
            may_differ = other is not body and (other.tracer.reads_flags or body.tracer.reads_flags)
            if may_differ and _as_it_runs(other, flags) != _as_it_runs(body, flags):
                self._peeled += 1
                if self._peeled > _MOST_PEELED:
                    self.refuse("depends on which of its carries require grad, and that keeps changing")
                raise MustPeelError
        return apply_body(body, firsts, arrays, like)

    def once(self, run: Callable[[], Sequence[Var]], like: Scan) -> TracedBody:
        """Traces a body that takes only what it captures. Its results are carries, which it never reads."""
        body = self.trace(lambda _carries, _rows: (run(), ()), (), (), (), like)
        self.check_is_closed(body)
        return body


def _is_repeat() -> bool:
    """Whether the running code is a body that has been traced before, so that the loops in it have been checked."""
    interceptor: Any = innermost()
    while interceptor is not None and not isinstance(interceptor, BodyTracer):
        interceptor = interceptor.parent
    return interceptor is not None and interceptor.is_repeat


def scan_like(**attributes: Any) -> Scan:
    """The attributes of a scan whose body is yet to be traced."""
    return Scan(_NO_GRAPH, **attributes)


def _draft(body: TracedBody, firsts: Sequence[Var], arrays: Sequence[Var], like: Scan, reads_carries: bool) -> Draft:
    """A generator that the body's graph draws from adds its state to the carries, after the others."""
    tracer, inputs, outputs = body.tracer, body.graph.inputs, body.graph.outputs
    given = len(firsts) if reads_carries else 0
    stand_ins = inputs[:given] if reads_carries else [Value(Type(x.dtype, x.shape)) for x in firsts]
    draft = Draft(list(map(Carry, firsts, stand_ins, outputs)), list(map(Feed, arrays, inputs[given:])))
    draft.fixed, draft.stacks = list(tracer.captured), list(outputs[len(firsts) : len(firsts) + len(body.rows)])
    for (generator, state), last in zip(tracer.first_states.items(), outputs[len(firsts) + len(body.rows) :]):
        draft.carries.append(Carry(new_var((cast(Recorder, tracer.parent).state_of(generator), None)), state, last))
    for feeds in tracer.ahead.values():
        stacks = drawn_beforehand([x.operand for x in feeds], [x.input.dtype for x in feeds], like.length, like.reverse)
        draft.sliced += [Feed(stack, x.input) for stack, x in zip(stacks, feeds)]
    return draft


def _chunk_for(length: Any) -> int:
    """Within a factor of two of the square root. For a symbolic length, the comparisons become guards."""
    if isinstance(length, int):
        return max(2, math.isqrt(length))
    chunk = 8
    while 4 * chunk * chunk < length:
        chunk *= 4
    return chunk


def apply_body(
    body: TracedBody, firsts: Sequence[Var], arrays: Sequence[Var], like: Scan, count: Var | None = None
) -> Sequence[Var]:
    """Applies the scan on the tape, and gives the last carries and the stacks."""
    body, repeats = body._replace(graph=body.tracer.with_chosen_modes(body.graph)), body.tracer.repeats
    draft = _draft(body, firsts, arrays, like, reads_carries=repeats)
    draft.count = count
    with intercepting(None):
        scan, operands = draft.finish(body.graph.nodes, like)
    if like.recomputes and repeats and like.bound == LENGTH:
        total = number_as(for_user(like.length), INT64)
        results = in_chunks(record, scan, operands, total, _chunk_for(like.length))
    elif like.bound == LENGTH:
        results = apply_with_invariants_outside(record, scan, operands)
    else:  # outside a loop that may not run, that work could put a NaN into the gradient
        results = scan.apply(record, operands)
    for generator, state in zip(body.tracer.first_states, results[len(firsts) :]):
        cast(Recorder, body.tracer.parent).states[generator] = state.data
    return [*results[: len(firsts)], *results[len(draft.carries) :]]


def placeholders(like: Sequence[Var]) -> list[Var]:
    """First values for the carries that stand for the results of a body that runs once."""
    return [owned(filled(record, 0, x)) for x in like]


def apply_branches(is_true: Var, if_true: TracedBody, if_false: TracedBody) -> Sequence[Var]:
    """A branch is a loop that runs once or not at all. The second one's results replace the first one's if it runs."""
    results: Sequence[Var] = placeholders(if_true.carries)
    for body, is_taken in ((if_true, is_true), (if_false, record(not_, is_true))):
        results = apply_body(body, results, (), BRANCH, converted(is_taken, INT64))
    return results


BRANCH = scan_like(bound=COUNT)
CHECKPOINT = scan_like(recomputes=True)
