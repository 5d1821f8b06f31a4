"""The stage that pushes tangents, or longer series (`stages/taylor.py`), through one run of another stage.

It takes the same saved values as the backward stages do, and is a stage like any other, so it can be differentiated in
either mode. It uses up one of the orders that `nderivs` allows for each coefficient of the series.
"""

from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

from stagejit.errors import DerivativeOrderError, GradientError
from stagejit.ir.graph import Node, Value, nested_nodes
from stagejit.ir.primitive import Family
from stagejit.ir.types import BOOL, Type
from stagejit.ops.masking import Mask, Role, role_of
from stagejit.ops.tangent_masks import Tangent
from stagejit.stages.activity import backward_path, downstream
from stagejit.stages.derive import DerivativeBuilder
from stagejit.stages.stage import Stage, Variant
from stagejit.stages.tangent import NoForwardRuleError
from stagejit.stages.taylor import Series, push_series


class ForwardRequest(NamedTuple):
    """What one forward pass has and needs, which selects a forward stage."""

    order: int  # the length of each series
    seeded: tuple[tuple[int, bool], ...]  # for each coefficient that is present, its input and whether it has a mask
    wanted: tuple[int, ...]  # the outputs whose series the pass needs
    masks_wanted: tuple[int, ...]  # those of them whose masks are of use further on
    recorded: tuple[bool, ...] | None  # if the pass is recorded, which of the coefficients require grad

    def __str__(self) -> str:
        kind = "tangents" if self.order == 1 else f"series of order {self.order}"
        inputs, recorded = sorted(dict(self.seeded)), "" if self.recorded is None else ", recorded"
        return f"{kind} of inputs {inputs}, for outputs {list(self.wanted)}{recorded}"


def inputs_used(stage: Stage, outputs: Collection[int]) -> list[bool]:
    """For each input, whether the derivatives of these outputs depend on its own."""
    graph = stage.graph
    active = downstream(graph, [value for value, flag in zip(graph.inputs, stage.requires_grad) if flag])
    _, reached = backward_path(graph, [graph.outputs[index] for index in outputs], active)
    return [value in reached for value in graph.inputs]


def _refuse_detached_cotangents(node: Node, active: set[Value]) -> None:
    """Raises for a custom backward that computes a gradient from detached cotangents, as eager code does.

    Such a backward has no forward rule, and differentiating it by its cotangents would silently give zero.
    """
    backward, results = node.attrs["backward"], node.attrs["results"]
    operands = compress(node.operands[results:], node.attrs["has_gradient"])
    gradients = [gradient for gradient, operand in zip(backward.outputs, operands) if operand in active]
    cotangents = backward.inputs[:results]
    computed = set(cotangents)
    for step in backward.nodes:
        if not computed.isdisjoint(step.operands):
            computed.update(step.outputs)
    if not (computed - downstream(backward, cotangents)).isdisjoint(gradients):
        raise GradientError(
            f"jvp needs the backward of {node.attrs['name']} to be differentiable by its cotangents, "
            "but it detaches them or only compares them"
        )


def forward_variant(stage: Stage, request: ForwardRequest) -> Variant | None:
    """The stage that answers `request`, or None if every series that it asks for is absent.

    It takes the saved values, and then each coefficient, followed by its mask if it has one. For each wanted output
    and each order, it gives the coefficient and then its mask.
    """
    graph, number = stage.graph, stage.number + request.order
    active = downstream(graph, [graph.inputs[position] for position, _ in request.seeded])
    path, _ = backward_path(graph, [graph.outputs[index] for index in request.wanted], active)
    if not path:
        return None
    if (nderivs := stage.options.nderivs) is not None and number > nderivs:
        raise DerivativeOrderError(
            f"this function was compiled with nderivs={nderivs}, and is being differentiated "
            f"{number} time(s). Pass nderivs={number}, or nderivs=None for any order."
        )
    for node in path:
        if node.family is Family.CALL and not node.primitive.runs_in_python:  # a traced custom backward
            _refuse_detached_cotangents(node, active)
    is_differentiated = request.order > 1 or request.recorded is not None
    roles = (role_of(node.primitive) for node in nested_nodes(path))
    if is_differentiated and number != nderivs and Role.READS in roles:
        raise NoForwardRuleError("only a backward pass can tell which eigenvalues are used")

    derived = DerivativeBuilder(graph, [stage.slots[slot] for slot in stage.saved], active)
    builder = derived.builder
    requires_grad = [request.recorded is not None and stage.requires_grad[slot] for slot in stage.saved]
    given: dict[Value, list[Tangent | None]] = {}
    for index, (position, has_mask) in enumerate(request.seeded):
        value = graph.inputs[position]
        term = builder.input(value.type)
        mask = Mask(builder.input(Type(BOOL, value.shape))) if has_mask else None
        given.setdefault(value, []).append(Tangent(term, mask))
        requires_grad += [request.recorded is not None and request.recorded[index], *[False] * has_mask]
    series: dict[Value, Series | None] = {
        x: [*terms, *[None] * (request.order - len(terms))] for x, terms in given.items()
    }
    for node in reversed(path):
        if any(own := list(map(series.get, node.operands))):
            outputs, operands = derived.arguments(node)
            found = push_series(builder, node.primitive, own, outputs, operands, node.attrs, request.order)
            series.update(zip(node.outputs, found))

    answers: list[Value | None] = []
    for index in request.wanted:
        for x in series.get(graph.outputs[index]) or [None] * request.order:
            mask = x.mask.spread(builder, x.shape) if x and x.mask and index in request.masks_wanted else None
            answers += [x.value if x else None, mask]
    return stage.variant(builder, answers, requires_grad, number) if any(answers) else None
