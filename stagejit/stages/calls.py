"""`call`, the primitive that applies a whole graph. It is declared here because its rule derives that graph."""

from collections.abc import Sequence
from typing import Any

from stagejit.ir.evaluation import evaluate_graph
from stagejit.ir.graph import Graph, Value
from stagejit.ir.primitive import Apply, Attrs, Family, Primitive
from stagejit.ir.types import Type
from stagejit.ops.batching import Batch, Flags, batched_graph
from stagejit.stages.derive import derive
from stagejit.stages.passes import inline_calls, remove_dead_code


def _result_types(*operands: Value, body: Graph) -> tuple[Type, ...]:
    if [x.type for x in operands] != [x.type for x in body.inputs]:
        raise TypeError(f"the graph takes ({', '.join(str(x.type) for x in body.inputs)})")
    return tuple(x.type for x in body.outputs)


class _CallDerivative:
    """Another call, whose graph recomputes what it needs of the body. So only the operands are saved."""

    def reads(self, needed: tuple[bool, ...], attrs: Attrs) -> tuple[bool, tuple[bool, ...]]:
        return False, (True,) * len(needed)

    def pull_back(
        self,
        ap: Apply,
        cotangents: Sequence[Any],
        outputs: Sequence[Any],
        operands: Sequence[Any],
        needed: Sequence[bool],
        attrs: Attrs,
    ) -> Sequence[Any]:
        body = inline_calls(attrs["body"])
        seeded = [x for x, g in zip(body.outputs, cotangents) if g is not None]
        targets = [x for x, flag in zip(body.inputs, needed) if flag]
        builder, gradients, _ = derive(body, body.inputs, seeded, targets, body.outputs)
        backward = remove_dead_code(builder.finish(list(gradients.values())))
        found = dict(zip(gradients, ap(call, *operands, *(g for g in cotangents if g is not None), body=backward)))
        return [found.get(x) for x in body.inputs]


def _batched_call(batch: Batch, operands: Sequence[Any], flags: Flags, attrs: Attrs) -> Any:
    body, is_batched = batched_graph(attrs["body"], flags, batch.size)
    return tuple(map(batch.spread, batch.ap(call, *operands, body=body), is_batched))


call: Primitive = Primitive(
    "call",
    Family.CALL,
    _result_types,
    lambda *arrays, body: tuple(evaluate_graph(body, arrays)),
    _CallDerivative(),
    has_several_results=True,
    inlined=lambda body: body,
    batching=_batched_call,
)
