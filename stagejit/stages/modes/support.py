"""Where a tangent is zero because of the program's structure, whatever the slopes along the way are.

That is so in the target's other columns, in padding, and where a constant was selected. A reverse pass drops those
elements, so an infinite slope there does no harm: `sqrt(maximum(x, 0))` has the gradient 0 at -1. A forward sweep would
multiply that slope by zero, and give NaN. So from an operation with poles on, it clears them. It also does until the
first matrix product, where that is cheap, so that an overflow or a NaN in one column doesn't spread to the others.
"""

from collections.abc import Iterable
from functools import partial, reduce

from stagejit.ir.graph import Node, Value
from stagejit.ir.primitive import Family, Rules
from stagejit.ops.arithmetic import add, and_, cast, not_equal, or_, where
from stagejit.ops.elementwise import has_slope
from stagejit.ops.shaping import broadcast, constant_of, filled, reshaped, sum_
from stagejit.stages.modes.nodes import TargetBuilder
from stagejit.stages.modes.operators import Direction, MultiIndex
from stagejit.stages.tangent import push_forward


class Supports:
    """A value's *support* in a direction is an array of its type that is positive wherever its tangent may not be zero.

    Supports are ordinary values. Most are constants that the builder folds, and then cost nothing at run time.
    """

    def __init__(self, builder: TargetBuilder) -> None:
        self._builder = builder
        self._known: dict[Direction, dict[Value, Value | None]] = {}

    def cleared(self, derivative: Value, value: Value, indices: Iterable[MultiIndex]) -> Value:
        """A sum of these partial derivatives of `value`, with zeros wherever the structure makes all of them zero."""
        builder, masks = self._builder, []
        for index in indices:
            supports = [self._of(value, direction) for direction in dict.fromkeys(index)]
            if None not in supports:
                if not (sparse := [builder(not_equal, x, 0) for x in supports if not self._is_full(x)]):
                    return derivative
                masks.append(reduce(partial(builder, and_), sparse))
        if not masks:
            return filled(builder, 0, value)
        mask = reduce(partial(builder, or_), masks)
        return derivative if self._is_full(mask) else builder(where, mask, derivative, 0)

    def _is_full(self, support: Value | None) -> bool:
        return support is not None and (array := constant_of(self._builder, support)) is not None and bool(array.all())

    def _of(self, value: Value, direction: Direction) -> Value | None:
        """None if the tangent is zero throughout."""
        builder = self._builder
        if direction not in self._known:
            self._known[direction] = {builder.targets[direction.target]: builder.seed(direction)}
        known = self._known[direction]
        for node in builder.path([value], lambda x: builder.depends_on(x, direction.target) and x not in known):
            known.update(zip(node.outputs, self._of_results(node, [known.get(x) for x in node.operands])))
        return known.get(value)

    def _of_results(self, node: Node, given: list[Value | None]) -> Iterable[Value | None]:
        builder, primitive, result = self._builder, node.primitive, node.output
        if node.family is Family.ELEMENTWISE and isinstance(primitive.derivative, Rules):
            # No tangent passes a step function such as `floor`, so it must not widen the support of what it scales.
            given = [x if has_slope(rule) else None for x, rule in zip(given, primitive.derivative.rules)]
        present = {position: x for position, x in enumerate(given) if x is not None}
        if not present:
            return [None] * len(node.outputs)
        if primitive.selects or (primitive.is_linear and node.family is not Family.ELEMENTWISE):
            # Their rules give each element a weight that is not negative, so no two supports cancel.
            (found,) = push_forward(builder, primitive, given, node.outputs, node.operands, node.attrs)
            return [filled(builder, 1, result) if self._is_full(found) else found]
        if any(map(self._is_full, given)) or len(node.outputs) > 1:
            return [filled(builder, 1, x) for x in node.outputs]
        if node.family is Family.CONTRACTION:
            terms = [self._summed(x, (len(x.shape) - 1 - position,)) for position, x in present.items()]
        elif node.family is Family.ELEMENTWISE:
            terms = [builder(cast, x, dtype=result.dtype) for x in present.values()]
        elif node.family is Family.REDUCTION:
            terms = [builder(sum_, present[0], **node.attrs)]
        else:
            return [filled(builder, 1, result)]
        return [builder(broadcast, reduce(partial(builder, add), terms), shape=result.shape)]

    def _summed(self, x: Value, axes: tuple[int, ...]) -> Value:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return reshaped(self._builder, self._builder(sum_, x, axes=axes), shape)
