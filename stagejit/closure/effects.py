"""What a trace holds besides its graph. A consumer that does not replay the trace must say what it honours."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

from stagejit.closure.guards import written_and_shared
from stagejit.closure.replay import SHARED_UPDATE, STRIDED_RESHAPE, is_contiguous_operand
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor
from stagejit.trace import GRADIENT_LEAVES_TRACE
from stagejit.tracing.records import Traced

_THE_GRAPH = ("graph", "inputs", "captured", "tree", "leaves", "shapes")

# The fields that say for which sizes and numbers a trace holds. `Replay.run` checks them even when it only probes.
SIZE_GUARDS = ("numbers", "assumptions", "computed")

_DESCRIPTIONS = {
    "checks": "reads a tensor's value in Python",
    "generators": "draws random numbers",
    "updates": "writes to an argument or a captured tensor",
    "reshaped": "writes to an argument or a captured tensor",
    "started": "makes an argument or a captured tensor require grad",
    "new_leaves": "makes a result require grad",
    "grads_read": "reads the .grad of an argument or a captured tensor",
    "grads_written": "sets the .grad of an argument or a captured tensor",
}


def unaccepted_effect(traced: Traced, accepted: Collection[str]) -> str | None:
    """What the function does, if it fills a field of `traced` that isn't `accepted`.

    So a field that is added to `Traced` is refused by every consumer, until that consumer names it.
    """
    for name in (field.name for field in fields(traced)):
        if getattr(traced, name) and name not in _THE_GRAPH and name not in accepted:
            return _DESCRIPTIONS.get(name, f"needs the trace's {name}")
    return None


def reason_to_run_eagerly(traced: Traced, operands: Sequence[Any]) -> str | None:
    """Why the graph is wrong for these operands, although they pass the guards. A probe doesn't ask this."""
    edges = [read(x).edge if isinstance(x, Tensor) else None for x in operands]
    if any(gradient.leaves_trace(edges) for gradient in traced.gradients):
        return GRADIENT_LEAVES_TRACE
    if traced.written and written_and_shared(operands, traced.written):
        return SHARED_UPDATE.reason
    if not all(is_contiguous_operand(operands[position]) for position in traced.reshaped):
        return STRIDED_RESHAPE.reason
    return None
