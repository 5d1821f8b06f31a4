"""Gives a root its derivatives by whatever its residual function captures (see `stages/implicit.py`).

To learn what that is, the function is traced once at the root, in eager code too.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from stagejit.devices import HOST
from stagejit.eager.context import GRAD_ENABLED, SEARCHING
from stagejit.eager.conversions import listing_conversions
from stagejit.eager.dynamic import current
from stagejit.eager.handle import read
from stagejit.eager.interception import in_compiled_function, intercepting, is_tracing
from stagejit.eager.tape import Var, record
from stagejit.eager.tensor import Tensor, wrap
from stagejit.errors import TracingError, UnsupportedError, user_line
from stagejit.ir.graph import Graph, GraphBuilder, Value
from stagejit.ir.primitive import Family
from stagejit.ir.types import Type
from stagejit.modes import Mode
from stagejit.ops.shaping import reshaped
from stagejit.stages.activity import downstream
from stagejit.stages.implicit import implicit
from stagejit.stages.passes import inline_calls, remove_dead_code
from stagejit.tracing.body import BodyTracer
from stagejit.tracing.control import CHECKPOINT, Construct

MOST_COUPLED_UNKNOWNS = 8192  # their Jacobian is a dense matrix


class searching(Mode, variables=(SEARCHING, GRAD_ENABLED)):
    """The mode for a solver's search, which nothing differentiates.

    `verify` holds fixed whatever a gradient is stopped at, so there the search must stay on the tape.
    """

    def __init__(self) -> None:
        pass

    def _switch(self) -> None:
        SEARCHING.set(True)
        if is_tracing() or not in_compiled_function():
            GRAD_ENABLED.set(False)


class _EagerTracer(BodyTracer):
    """Traces a function outside any trace. Its graph serves only this point, so Python may read any value."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__(refuse, CHECKPOINT)
        self.in_compiled_function, self.tape_observer = True, None

    def with_chosen_modes(self, graph: Graph) -> Graph:
        return inline_calls(graph)

    def escape_error(self) -> TracingError:
        self._refuse("keeps a tensor that it made, in a list or on an object; return that tensor instead")

    def observe(self, data: Any) -> np.ndarray:
        return super().observe(data) if self.is_mapped else self.concrete(data)

    def device_of(self, var: Var) -> str:
        return HOST

    def moved(self, var: Var, device: str) -> Any:
        return var.data


def _is_elementwise(body: Graph) -> bool:
    """Whether each element of the residual depends only on the same element of the root."""
    root = body.inputs[0]
    active = downstream(body, [root])
    on_the_way = [node for node in body.nodes if not active.isdisjoint(node.outputs)]
    return all(node.family is Family.ELEMENTWISE and node.output.shape == root.shape for node in on_the_way)


def _as_systems(body: Graph, name: str) -> Graph:
    """The body with the root as one system or, if its elements are independent, as a batch of them."""
    builder, root = GraphBuilder(), body.inputs[0]
    size = math.prod(root.shape)
    shape = (size, 1) if _is_elementwise(body) else (size,)
    if current(shape[-1]) > MOST_COUPLED_UNKNOWNS:
        raise UnsupportedError(
            f"{name} is differentiated through a dense Jacobian, and so takes at most {MOST_COUPLED_UNKNOWNS} unknowns "
            f"that depend on each other, not {current(size)}. Iterate with sj.func.while_loop, or use sj.no_grad()."
        )
    first, *others = map(builder.input, [Type(root.dtype, shape), *(x.type for x in body.inputs[1:])])
    (residual,) = builder.inline(body, [reshaped(builder, first, root.shape), *others])
    return builder.finish([reshaped(builder, residual, shape)])


def with_implicit_derivatives(name: str, residual: Callable[[Tensor], Tensor], root: Tensor) -> Tensor:
    """`root`, at which `residual` is zero, as a function of the tensors that `residual` uses."""
    if not GRAD_ENABLED.get():
        return root
    line, found = user_line(), read(root)

    def refuse(what: str) -> NoReturn:
        raise TracingError(f"{name} at {line} can't be differentiated, since its function {what}")

    tracer = BodyTracer(Construct(name).refuse, CHECKPOINT) if is_tracing() else _EagerTracer(refuse)
    converted: list[Var] = []
    with intercepting(tracer), tracer:
        with listing_conversions(converted):
            value = residual(wrap(tracer.stand_in(found, requires_grad=True)))
        traced = tracer.finish([read(value)])
        body = tracer.with_chosen_modes(traced)
    if tracer.ahead or tracer.states:
        refuse("draws random numbers")
    if not tracer.captured or not (is_tracing() or tracer.is_mapped or any(x.operand.edge for x in tracer.captured)):
        return root
    if not downstream(traced, traced.inputs[:1]).isdisjoint(x.data for x in converted if isinstance(x.data, Value)):
        refuse(
            "turns its argument into a Python number, as float and math.exp do; use NumPy's functions or, for a "
            "number that is only logged, x.detach().item()"
        )
    with intercepting(None):
        body = _as_systems(remove_dead_code(body), name)
    operands = [reshaped(record, found, body.inputs[0].shape), *(x.operand for x in tracer.captured)]
    return wrap(reshaped(record, record(implicit, *operands, body=body), found.shape))
