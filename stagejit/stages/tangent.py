"""Forward mode: from the tangents of a node's operands to the tangents of its results.

The forward rules are derived from the primitives' records. A linear primitive is its own rule, an elementwise one has
the same rule in both directions, a product has the product rule, and any other rule is the transpose of the backward
rule. A forward rule reads only the values that the backward rule reads, so it runs from the same saved values.

None is an absent tangent, which stands for zeros. Any other tangent has the shape and the dtype of its value.
"""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

from stagejit.ir.graph import Constant, Graph, GraphBuilder, Node, Value, nested_nodes
from stagejit.ir.interpreter import Interpreter, apply_graph
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive, Rules
from stagejit.ir.types import Type
from stagejit.ops.arithmetic import add
from stagejit.ops.calls import OFF_THE_TAPE
from stagejit.ops.elementwise import has_slope
from stagejit.ops.shaping import broadcast, filled
from stagejit.ops.tangent_masks import MaskCarrier, Tangent, as_tangent, is_zero, starts_tangent_masks
from stagejit.stages.derive import derive
from stagejit.stages.passes import remove_dead_code


class NoForwardRuleError(Exception):
    """An operation has no forward rule that agrees with its backward rule. The message says why."""


def push_forward(
    ap: Apply,
    primitive: Primitive,
    tangents: Sequence[Any],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    attrs: Attrs,
) -> Sequence[Any]:
    """The tangent of each result of one node.

    As for `Derivative.pull_back`, an operand that the backward rule doesn't read may be given as its `Type`, and
    results that it doesn't read may be None.
    """
    needed = tuple([x is not None for x in tangents])
    if primitive.derivative is None or True not in needed:
        return [None] * len(outputs)
    if primitive.inlined:
        return push_through(ap, primitive.inlined(**attrs), operands, tangents)[1]
    is_elementwise = primitive.family is Family.ELEMENTWISE and not primitive.has_several_results
    if not (primitive.tangent or primitive.is_linear or is_elementwise or _has_product_rule(primitive, needed)):
        return _by_transposed_rule(ap, primitive, tangents, outputs, operands, attrs)

    out = outputs[0]
    dtype, shape = (out.dtype, out.shape) if out is not None else result_types(primitive, operands, attrs)[0]
    if dtype.kind != "f":
        return [None]
    if primitive.tangent:
        terms = [primitive.tangent(ap, tangents, out, *operands, **attrs)]
    elif primitive.is_linear and not (is_elementwise and _lacks_a_tangent(tangents, operands)):
        terms = [ap(primitive, *_linear_operands(ap, tangents, operands), **attrs)]
    elif is_elementwise:  # its Jacobian is diagonal, and so is its own transpose
        assert isinstance(primitive.derivative, Rules)
        terms = [
            rule(ap, tangent, out, *operands, **attrs)
            for rule, tangent in zip(primitive.derivative.rules, tangents)
            if tangent is not None and has_slope(rule)
        ]
    else:
        terms = [
            ap(primitive, *operands[:position], tangent, *operands[position + 1 :], **attrs)
            for position, tangent in enumerate(tangents)
            if tangent is not None
        ]
    if not (terms := [term for term in terms if term is not None]):
        return [None]
    total = reduce(partial(ap, add), terms)
    return [total if total.shape == shape else ap(broadcast, total, shape=shape)]


def push_masked(
    ap: Apply,
    primitive: Primitive,
    tangents: Sequence[Tangent | None],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    attrs: Attrs,
) -> list[Tangent | None]:
    """As `push_forward`, for tangents that carry their masks (`ops/tangent_masks.py`)."""
    if not primitive.inlined and (starts_tangent_masks(primitive) or any(x and x.mask for x in tangents)):
        return list(map(as_tangent, push_forward(MaskCarrier(ap), primitive, tangents, outputs, operands, attrs)))
    values = [x and x.value for x in tangents]
    return list(map(as_tangent, push_forward(ap, primitive, values, outputs, operands, attrs)))


def push_through(
    ap: Apply, graph: Graph, inputs: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Applies `graph` through `ap`, and gives its outputs and their tangents."""

    def step(node: Node, pairs: list[tuple[Any, Any]]) -> Any:
        operands, given = [value for value, _ in pairs], [tangent for _, tangent in pairs]
        if isinstance(ap, GraphBuilder):
            ap.origin = node.origin
        outputs = node.primitive.results(ap(node.primitive, *operands, **node.attrs))
        return zip(outputs, push_masked(ap, node.primitive, given, outputs, operands, node.attrs))

    def constant(value: Constant) -> tuple[Any, None]:
        return value if isinstance(ap, GraphBuilder) else value.array, None

    pairs = Interpreter(step, constant).run(graph, zip(inputs, map(as_tangent, tangents)))
    return [value for value, _ in pairs], [tangent and tangent.value for _, tangent in pairs]


class TangentGraph(NamedTuple):
    graph: Graph  # its outputs are those of the original graph, and then the tangents that are present
    has_tangent: tuple[bool, ...]  # one flag for each output of the original graph


def tangent_graph(graph: Graph, has_tangent: Sequence[bool]) -> TangentGraph:
    """`graph` with its forward derivative. It takes the same inputs, and then a tangent for each flagged one."""
    builder = GraphBuilder(graph.stage)
    inputs = [builder.input(value.type) for value in graph.inputs]
    tangents = [builder.input(value.type) if flag else None for value, flag in zip(graph.inputs, has_tangent)]
    outputs, found = push_through(builder, graph, inputs, tangents)
    finished = remove_dead_code(builder.finish([*outputs, *(x for x in found if x is not None)]))
    return TangentGraph(finished, tuple(x is not None for x in found))


def result_types(primitive: Primitive, operands: Sequence[Any], attrs: Attrs) -> Sequence[Type]:
    return primitive.results(primitive.infer(*[Value(Type(x.dtype, x.shape)) for x in operands], **attrs))


def _has_product_rule(primitive: Primitive, needed: Sequence[bool]) -> bool:
    return all(position in primitive.linear_in for position, flag in enumerate(needed) if flag)


def _lacks_a_tangent(tangents: Sequence[Any], operands: Sequence[Any]) -> bool:
    return any(tangent is None and x.dtype.kind == "f" for tangent, x in zip(tangents, operands))


def _linear_operands(ap: Apply, tangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The operands with which a linear primitive computes its own tangent. Indices and conditions stay as they are."""
    return [
        tangent if tangent is not None else x if x.dtype.kind != "f" else filled(ap, 0, x)
        for tangent, x in zip(tangents, operands)
    ]


class _TransposedRule(NamedTuple):
    graph: Graph  # takes a node's operands, its results, a cotangent for each result, and the tangents that it uses
    uses: tuple[int, ...]  # the positions of the operands whose tangents it takes
    has_tangent: tuple[bool, ...]  # one flag for each result


def _by_transposed_rule(
    ap: Apply,
    primitive: Primitive,
    tangents: Sequence[Any],
    outputs: Sequence[Any],
    operands: Sequence[Any],
    attrs: Attrs,
) -> list[Any]:
    types, needed = tuple([Type(x.dtype, x.shape) for x in operands]), tuple([x is not None for x in tangents])
    zeros = tuple([position for position, x in enumerate(operands) if is_zero(x)])
    rule = _transposed_rule(primitive, types, needed, zeros, tuple(attrs.items()))
    # The backward rule is linear in the cotangents, so its derivative by them doesn't read them.
    # Only a loop's may still take them, for work that lowering will remove.
    unread = rule.graph.inputs[len(operands) + len(outputs) :][: len(outputs)]
    used = {x for node in rule.graph.nodes for x in node.operands} if primitive.family is Family.CONTROL else ()
    cotangents = [filled(ap, 0, x) if x in used else None for x in unread]
    inputs = [*operands, *outputs, *cotangents, *(tangents[position] for position in rule.uses)]
    found = iter(apply_graph(ap, rule.graph, inputs))
    return [next(found) if flag else None for flag in rule.has_tangent]


@lru_cache(maxsize=256)
def _transposed_rule(
    primitive: Primitive,
    types: tuple[Type, ...],
    needed: tuple[bool, ...],
    zeros: tuple[int, ...],
    attr_items: tuple[tuple[str, Any], ...],
) -> _TransposedRule:
    """Records the backward rule as a graph, and differentiates that graph by the cotangents.

    `zeros` are the positions of the operands that are the constant 0. A custom backward gets its constants that way.
    """
    attrs, builder = dict(attr_items), GraphBuilder()
    is_users = primitive.family is Family.CALL  # its backward is a `Function`'s, which may be anything
    if is_users and primitive.runs_in_python:
        raise NoForwardRuleError(f"the backward of {attrs.get('callback', primitive)} runs in Python")
    if is_users and attrs["name"].endswith(OFF_THE_TAPE):
        raise NoForwardRuleError(attrs["name"])
    if primitive.family is Family.CONTROL:
        check_custom_backwards(attrs["body"])
    operands, results = list(map(builder.input, types)), result_types(primitive, types, attrs)
    outputs, cotangents = list(map(builder.input, results)), list(map(builder.input, results))
    seeds = [x if x.dtype.kind == "f" else None for x in cotangents]
    assert primitive.derivative is not None
    gradients = primitive.derivative.pull_back(builder, seeds, outputs, operands, needed, attrs)
    present = {position: x for position, x in enumerate(gradients) if x is not None}
    backward = remove_dead_code(builder.finish(list(present.values())))
    if is_users and not _is_linear_in(backward, cotangents, [operands[at] for at in zeros]):
        raise NoForwardRuleError(f"the backward of {attrs['name']} isn't linear in its cotangent")
    targets = [x for x in seeds if x is not None]
    forward, found, _ = derive(backward, backward.inputs, backward.outputs, targets, backward.outputs)
    graph = remove_dead_code(forward.finish([found[x] for x in cotangents if x in found]))
    return _TransposedRule(graph, tuple(present), tuple(x in found for x in cotangents))


def check_custom_backwards(body: Graph) -> None:
    """Raises if the body of a loop applies a `Function` whose backward can't be transposed."""
    for node in nested_nodes(body.nodes):
        if node.family is Family.CALL and node.primitive.derivative is not None:
            types, needed = tuple(x.type for x in node.operands), tuple(x.dtype.kind == "f" for x in node.operands)
            zeros = tuple(position for position, x in enumerate(node.operands) if is_zero(x))
            _transposed_rule(node.primitive, types, needed, zeros, tuple(node.attrs.items()))


def _is_linear_in(graph: Graph, variables: Sequence[Value], zero_inputs: Sequence[Value]) -> bool:
    """Whether the structure of `graph` proves that every output is a linear function of the `variables`."""
    varying, zeros = set(variables), set(zero_inputs)

    def is_linear(x: Value) -> bool:
        return x in varying or x in zeros or is_zero(x)

    for node in graph.nodes:
        positions = [position for position, x in enumerate(node.operands) if x in varying]
        floats = [x for x in node.operands if x.dtype.kind == "f"]
        stays_linear = node.primitive.is_linear and node.output.dtype.kind == "f" and all(map(is_linear, floats))
        if not positions:
            zeros.update(node.outputs if stays_linear and floats else ())
        elif stays_linear or (len(positions) == 1 and positions[0] in node.primitive.linear_in):
            varying.update(node.outputs)
        else:
            return False
    return all(map(is_linear, graph.outputs))
