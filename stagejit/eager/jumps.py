"""Warns where the function of an integrator compares or rounds values that require grad.

A comparison has no gradient. That is right for one point, but an integral also changes as the place of a jump moves.
"""

import sys
import traceback
import warnings
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

import numpy as np

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.engine import history
from stagejit.eager.interception import innermost
from stagejit.eager.tape import Edge
from stagejit.errors import is_ours
from stagejit.modes import Mode

JUMPING = {np.less, np.less_equal, np.greater, np.greater_equal, np.sign, np.heaviside, np.floor, np.ceil, np.trunc}
_NAMESPACE = ("stagejit.numpy._functions", "stagejit.numpy_api.on_data")  # these only pass the user's call on


class Integration(NamedTuple):
    start: int  # the order of the tape when the function was called
    remedy: str


INTEGRATION: ContextVar[Integration | None] = ContextVar("integration", default=None)


class integrating(Mode, variables=(INTEGRATION,)):
    """Runs a block as part of this `Integration`."""


def check_jump(integration: Integration, edges: Sequence[Edge], caller: FrameType) -> None:
    """A leaf that the function made for a gradient of its own doesn't count."""
    while caller.f_globals.get("__name__") in _NAMESPACE and caller.f_back:
        caller = caller.f_back
    if is_ours(caller) or not GRAD_ENABLED.get():
        return
    innermost().note_requires_grad_read()
    reached = [*edges, *(edge for node in history(edges, integration.start) for edge in node.edges if edge)]
    if any(node.order < integration.start for node, _ in reached):
        warnings.warn(
            "this compares or rounds values that require grad inside an integrator. If the function jumps here, the "
            f"derivatives miss that the jump moves. {integration.remedy} If it is continuous, write it with "
            "np.maximum, or compare t.detach().",
            stacklevel=[frame for frame, _ in traceback.walk_stack(sys._getframe())].index(caller) + 1,
        )
