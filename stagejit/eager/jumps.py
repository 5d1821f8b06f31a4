"""Warns where the function of an integrator compares values that require grad.

A comparison has no gradient. That is right for one point, but an integral also changes as the place of a jump moves.
"""

import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from stagejit.eager.engine import history
from stagejit.eager.tape import Edge
from stagejit.errors import is_ours


class Integration(NamedTuple):
    start: int  # the order of the tape when the function was called
    remedy: str


INTEGRATION: ContextVar[Integration | None] = ContextVar("integration", default=None)


def check_jump(integration: Integration, edges: Sequence[Edge], caller: FrameType) -> None:
    """A leaf that the function made for a gradient of its own doesn't count."""
    reached = [*edges, *(edge for node in history(edges, integration.start) for edge in node.edges if edge)]
    if not is_ours(caller) and any(node.order < integration.start for node, _ in reached):
        warnings.warn(
            "this comparison of values that require grad is inside an integrator. If the function jumps here, the "
            f"derivatives miss that the jump moves. {integration.remedy} If it is continuous, write it with "
            "np.maximum, or compare t.detach().",
            stacklevel=4,
        )
