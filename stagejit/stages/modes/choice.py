"""The choice of mode, from the traced graph to the cheaper of two graphs that compute the same."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stagejit.ir.graph import Graph, Node, Value
from stagejit.ir.types import Shape
from stagejit.stages.modes.cost import CHEAPER_IN_REVERSE, graph_cost
from stagejit.stages.modes.expansion import Budget, OverBudgetError, expand, plan
from stagejit.stages.modes.forward import Formulated, formulate
from stagejit.stages.modes.nodes import BackwardPass, CannotDeferError, gradient
from stagejit.stages.modes.operators import Operator, plan_sweeps
from stagejit.stages.modes.preparation import Prepared, could_share_sweeps, passes_in, prepare
from stagejit.stages.passes import inline_calls, remove_dead_code
from stagejit.stages.tangent import NoForwardRuleError

_WORTHWHILE = 0.9  # of the traced graph's cost. The estimate is rough, so a near tie leaves the program as written.
_BUDGET = 1.5  # times the cost in reverse. Rough counts, and a graph that still has dead code, may go this far over.
# Forward mode may build this many nodes, and two for each traced one, so that a first call is not much slower for it.
_SPARE_NODES = 1000
_MOST_NODES = 200_000  # where passes were deferred, and so there is nothing to compare with


class Chosen(NamedTuple):
    graph: Graph
    notes: tuple[str, ...] = ()  # for the user: the mode of each gradient, and why


def choose_modes(traced: Graph, sources: Collection[Value], optimize: bool = True) -> Chosen:
    """`traced` without the nodes that stand for its backward passes. `sources` are the inputs that require grad."""
    if not (passes := passes_in(traced)):
        return Chosen(traced)
    as_written = inline_calls(traced)
    has_deferred = any(node.primitive is gradient for node in passes)
    if not has_deferred and not (optimize and could_share_sweeps(traced)):
        reason = CHEAPER_IN_REVERSE if optimize else "optimize=False"
        return Chosen(as_written, _notes([(node, f"reverse mode; {reason}") for node in passes]))
    prepared = prepare(traced)
    graph, found = _cheapest(prepared, as_written, sources, has_deferred)
    if has_deferred and graph is as_written:
        raise CannotDeferError
    return Chosen(graph, _notes(_descriptions(passes, prepared, found)))


def _cheapest(
    prepared: Prepared, as_written: Graph, sources: Collection[Value], has_deferred: bool
) -> tuple[Graph, Formulated]:
    """Starts with every pass forward that can be, and puts more of them back in reverse for as long as any are left."""
    edges = _edges(as_written, sources)
    results = [position for position, bits in enumerate(edges) if bits]
    most_nodes = _MOST_NODES if has_deferred else _SPARE_NODES + 2 * len(as_written.nodes)
    cost = math.inf if has_deferred else None
    refusals: dict[int, str] = {}
    best = None
    while True:
        found = formulate(prepared.graph, prepared.targets, results, refusals)
        if not (forward := {key for key, choice in found.choices.items() if not choice.refusal}):
            return best or (as_written, found)
        if dearer := _with_too_many_sweeps(found):
            refusals |= dict.fromkeys(dearer, CHEAPER_IN_REVERSE)
            continue
        cost, reason = cost or graph_cost(remove_dead_code(as_written)), CHEAPER_IN_REVERSE
        try:
            candidate = expand(found.graph, found.targets, results, Budget(_BUDGET * cost, most_nodes))
            if _edges(candidate, sources) != edges:
                reason = "forward mode would give no gradient where the tape gives zeros"
            elif (own_cost := graph_cost(candidate)) < _WORTHWHILE * cost:
                best, cost = (candidate, found), own_cost
        except (OverBudgetError, NoForwardRuleError) as error:
            reason = str(error)
        # The gradient of a function of derivatives, such as a residual, may be cheaper as a reverse pass over them.
        last = {key for key in forward if not found.choices[key].is_of_formulas}
        if best and (has_deferred or not last):
            return best
        refusals |= dict.fromkeys(last or forward, reason)


def _edges(graph: Graph, sources: Collection[Value]) -> list[int]:
    """For each output, the bit set of the sources that its gradient flows back to."""
    reached = {source: 1 << position for position, source in enumerate(sources)}
    for node in graph.nodes if sources else ():
        bits = 0
        for operand in node.operands if node.primitive.derivative else ():
            bits |= reached.get(operand, 0)
        reached.update((x, bits) for x in node.outputs if bits and x.dtype.kind == "f")
    return [reached.get(output, 0) for output in graph.outputs]


def _with_too_many_sweeps(found: Formulated) -> list[int]:
    """The passes that plainly take more sweeps forward than in reverse. Those over equal rows count together."""
    operators: dict[Shape, set[Operator]] = defaultdict(set)
    shapes = {number: value.shape for value, number in found.targets.items()}
    for operator in plan(found.graph)[1].values():
        direction = operator[0].partial[0]
        operators[shapes[direction.target][: direction.row_axes]].add(operator)
    dearer: list[int] = []
    for row_shape, own in operators.items():
        passes = {key: x for key, x in found.choices.items() if not x.refusal and x.row_shape == row_shape}
        if plan_sweeps(own).sweeps > _BUDGET * sum(x.reverse_sweeps for x in passes.values()):
            dearer += passes
    return dearer


def _descriptions(passes: Sequence[Node], prepared: Prepared, found: Formulated) -> list[tuple[Node, str]]:
    choices = {node.output: found.choices[key] for key, node in prepared.traced.items()}
    described = []
    for node in passes:
        if (choice := choices.get(node.output)) is None:
            if node.output in prepared.through_functions:
                described.append((node, "reverse mode; it goes through an sj.Function or a loop"))
        elif choice.refusal:
            described.append((node, f"reverse mode; {choice.refusal}"))
        else:
            described.append((node, f"forward mode, along {choice.columns} column(s)"))
    return described


def _notes(descriptions: Sequence[tuple[Node, str]]) -> tuple[str, ...]:
    """One line for each kind of pass, however often the program repeats it."""
    lines = Counter[str]()
    for node, description in descriptions:
        first, *others = BackwardPass.of_node(node).targets
        more = f" and {len(others)} more" if others else ""
        lines[f"at {node.origin.line} by {first.type}{more}: {description}"] += 1
    return tuple(f"{'gradient' if count == 1 else f'{count} gradients'} {line}" for line, count in lines.items())
