"""Moves the work that is the same in every iteration out of a scan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stagejit.ir.graph import Constant, Graph, Node, nested_nodes
from stagejit.ir.interpreter import apply_graph
from stagejit.ir.primitive import Apply, Family
from stagejit.ir.scalar import BodyBuilder, Instruction
from stagejit.stages.loops.form import LENGTH, Draft, Feed, Scan, once_per_body
from stagejit.stages.passes import remove_dead_code

_NEVER_FAILING = (Family.VIEW, Family.ASSEMBLY, Family.REDUCTION, Family.CONTRACTION)


class _Split(NamedTuple):
    before: Graph  # from the scan's fixed operands to the values that are now fixed too
    scan: Scan
    operands: Sequence[Any]  # each is a position among the scan's operands, followed by the outputs of `before`


def _may_run_once(node: Node) -> bool:
    """The backward of a `Function` needn't be linear, so it must get each iteration's cotangent, and not their sum."""
    return all(each.family is not Family.CALL for each in nested_nodes([node]))


def _is_safe_to_waste(node: Node) -> bool:
    """Whether a lowered node can't raise, so that it may run even if the loop doesn't."""
    if node.family is not Family.ELEMENTWISE or node.primitive.runs_in_python:
        return node.family in _NEVER_FAILING
    body = BodyBuilder()
    operands = [body.add(Instruction("load", x.dtype, immediate=at)) for at, x in enumerate(node.operands)]
    node.primitive.body(body, *operands, **node.attrs)
    return all(instruction.op != "require" for instruction in body.positions)


@once_per_body
def _split(scan: Scan) -> _Split | None:
    body = scan.body
    fixed = tuple(scan.split_operands(body.inputs)[2])
    invariant, outside, inside = set(fixed), [], []
    for node in body.nodes:
        is_invariant = all(x in invariant or isinstance(x, Constant) for x in node.operands)
        if is_invariant := is_invariant and (_may_run_once(node) if scan.bound == LENGTH else _is_safe_to_waste(node)):
            invariant.update(node.outputs)
            outside.append(node)
        if not is_invariant or node.family is Family.VIEW:  # a view costs nothing, and the body's rewrites can see it
            inside.append(node)
    inside = list(remove_dead_code(Graph((), tuple(inside), body.outputs)).nodes)
    used = {*body.outputs, *(x for node in inside for x in node.operands)}
    moved = tuple(x for node in outside if node.family is not Family.VIEW for x in node.outputs if x in used)
    if not moved:
        return None
    count = len(body.inputs) + 1  # the last position is that of the count, if there is one
    draft = Draft.of(scan, range(count))
    draft.fixed += [Feed(position, x) for position, x in enumerate(moved, count)]
    before = remove_dead_code(Graph(fixed, tuple(outside), moved, body.stage))
    return _Split(before, *draft.finish(inside, scan, simplifies=False))


def apply_with_invariants_outside(ap: Apply, scan: Scan, operands: Sequence[Any]) -> Sequence[Any]:
    """Applies the scan. A branch or a checkpoint, which runs at most once, is left as it is."""
    if (split := _split(scan) if scan.repeats else None) is None:
        return scan.apply(ap, operands)
    moved = apply_graph(ap, split.before, scan.split_operands(operands)[2])
    known = [*operands[: len(scan.body.inputs)], operands[-1], *moved]
    return split.scan.apply(ap, [known[x] if isinstance(x, int) else x for x in split.operands])
