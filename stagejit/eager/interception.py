"""The one interface by which the tracer, `vmap` and `verify`'s sandbox take over the tape's operations.

Ordinarily the tape computes each operation at once. While an `Interceptor` is running, the tape hands each operation
to it instead. Interceptors form a stack. At the bottom is the one that really computes: `EAGER`, a `Tracer` or a
`Sandbox`. Above that is a `Batcher` for each running `vmap`, which rewrites an operation and passes it to its parent,
and a `BodyTracer` for each loop whose body is being traced.

Other code calls a method of `innermost()`, or one of the predicates at the end of this file. It never tests which
class an interceptor has.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from stagejit.devices import device_of, moved
from stagejit.eager.computation import compute
from stagejit.errors import TracingError
from stagejit.ir.primitive import Attrs, Primitive
from stagejit.ir.sizes import JUDGE, Judge
from stagejit.ir.types import Shape
from stagejit.modes import Mode

if TYPE_CHECKING:
    from stagejit.eager.batcher import Batcher
    from stagejit.eager.draws import Draw
    from stagejit.eager.function_call import FunctionCall
    from stagejit.eager.function_node import Context, FunctionNode
    from stagejit.eager.tape import Edge, PrimitiveNode, TapeNode, Var
    from stagejit.eager.tensor import Tensor
    from stagejit.stages.modes.nodes import BackwardPass
    from stagejit.stages.stage import Stage


class Rewindable(Protocol):
    """A random generator, whose state is put back when a call that drew from it is abandoned."""

    def __hash__(self) -> int: ...

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...

    def _sample(self, method: Callable[..., Any], *arguments: Any) -> np.ndarray:
        """What a method of NumPy's generator draws from this one's stream."""


class SymbolicTrace(Judge, Protocol):
    """What only the interceptor that builds a graph can do: follow the sizes and numbers that vary between calls."""

    def current(self, value: Any) -> Any:
        """`value`, with each symbolic size replaced by the number that it is in the call being traced."""

    def assume(self, formula: Any, holds: bool) -> None:
        """Adds a guard that a comparison of sizes and numbers comes out as it did this time."""

    def note_formula(self, formula: Any) -> None:
        """Makes each replay compute the formula. If that raises, the call is a cache miss."""

    def effects_so_far(self) -> list[Any]:
        """An object for each random draw and each updated operand, which callers compare by identity."""


class TapeObserver(Protocol):
    """Is told all that happens on the tape, so that `verify` can check the derivatives that a function takes."""

    def note_node(
        self, node: PrimitiveNode, given: Sequence[Any], datas: Sequence[Any], results: Sequence[Any]
    ) -> None:
        """The tape has a new node. `datas` are the `given` operands without their edges."""

    def note_derivative(self, roots: Sequence[Edge], targets: Collection[Edge] | None, forward_order: int = 0) -> None:
        """The `roots` are about to be differentiated by `targets`, or by every leaf.

        `forward_order` is the length of the series in a forward pass, and 0 for a backward pass.
        """


class Interceptor:
    """Receives the tape's operations. The methods here do what eager code does, and a subclass overrides what differs.

    A subclass sets the flags below for itself if it is at the bottom of the stack, and otherwise inherits its parent's.
    """

    tracer: SymbolicTrace | None = None  # the interceptor at the bottom, if it builds a graph
    is_mapped = False  # whether a `vmap` is running
    in_compiled_function = False  # whether the running code is the Python body of a compiled function
    inlines_functions = True  # whether a `Function` that is marked traceable is looked into, and not called opaquely
    retains_graphs = False  # whether every backward pass keeps the tape's saved values
    tape_observer: TapeObserver | None = None

    def __init__(self, parent: Interceptor | None = None) -> None:
        self.parent = parent
        if parent is not None:
            self.tracer, self.in_compiled_function = parent.tracer, parent.in_compiled_function
            self.inlines_functions, self.retains_graphs = parent.inlines_functions, parent.retains_graphs
            self.tape_observer, self.is_mapped = parent.tape_observer, parent.is_mapped

    # The stack

    def outside(self) -> intercepting:
        """A `with` block that runs as the code around this interceptor does."""
        return intercepting(self.parent)

    def is_within(self, other: Interceptor) -> bool:
        """Whether `other` is this interceptor or one below it on the stack."""
        return self is other or (self.parent is not None and self.parent.is_within(other))

    def batcher_of(self, values: Sequence[Any]) -> Batcher | None:
        """The innermost `vmap` that maps any of these values, which may be `Var`s or their data."""
        return None

    # Operations

    def __call__(self, primitive: Primitive, /, *operands: Any, **attrs: Any) -> Any:
        """Applies a primitive to data that has no place on the tape."""
        return compute(primitive, *operands, **attrs)

    def apply_recorded(self, primitive: Primitive, operands: Sequence[Any], datas: Sequence[Any], attrs: Attrs) -> Any:
        """The result's data for an operation that the tape records. `datas` are the `operands` without their edges."""
        return self(primitive, *datas, **attrs)

    def inlined_stage(self, stage: Stage, datas: Sequence[Any], sizes: tuple[Any, ...]) -> Sequence[Any] | None:
        """The outputs of a stage whose graph this interceptor takes over, or None if the stage's code is to run."""
        return None

    def computes_in(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which values that would eagerly have `dtype` are held."""
        return dtype if self.parent is None else self.parent.computes_in(dtype)

    def device_of(self, var: Var) -> str:
        return device_of(var.data)

    def moved(self, var: Var, device: str) -> Any:
        """The data of `var` on another device."""
        return moved(var.data, device)

    # Tensors that were made outside

    def proxy(self, tensor: Tensor) -> Tensor:
        """The tensor that stands, under this interceptor, for one that was made outside it."""
        return tensor

    def is_proxy(self, tensor: Tensor) -> bool:
        """Whether changes to this tensor's `requires_grad` must go through `start_gradient`."""
        return False

    def start_gradient(self, proxy: Tensor) -> None:
        """Makes a proxy require grad, along with the tensor that it stands for."""
        proxy.requires_grad_()

    def read_grad(self, proxy: Tensor) -> Tensor | None:
        """The `.grad` that a proxy starts with, which is fetched only when the user's code asks for it."""
        return None

    def escape_error(self) -> TracingError:
        """The error for using, outside this interceptor, a tensor that was made under it."""
        return TracingError(
            "this tensor was made while a compiled function was being traced, and has escaped from it. "
            "Return it from that function instead."
        )

    # Gradients

    def note_backward(self, reached: Collection[TapeNode], targets: Collection[Edge] | None) -> None:
        """A backward pass is about to visit the `reached` nodes, for the gradients by `targets` or by every leaf."""

    def note_release(self, node: TapeNode, outputs: Collection[int]) -> None:
        """A backward pass has gone through the node from these outputs, and has freed what it saved for them."""

    def note_requires_grad_read(self) -> None:
        """What the running code does from here on may depend on which tensors require grad."""

    def mark_gradients(self, gradients: Sequence[Var], backward: BackwardPass) -> list[Any]:
        """The data of the `gradients` that a pass found. A trace notes in it how they came about."""
        return [x.data for x in gradients]

    def may_defer(self, backward: BackwardPass, is_forced: bool) -> bool:
        """Whether to leave a pass to the compiler. `is_forced` says that it goes through a deferred one."""
        return False

    def deferred(self, backward: BackwardPass) -> Sequence[Any]:
        """The data of the gradients of a pass that `may_defer` has accepted."""
        raise NotImplementedError

    def distinct(self, data: Any) -> Any:
        """Equal data for a new leaf. In a trace it is a new value, whose uses are the leaf's and no other tensor's."""
        return data

    def data_for_new_leaf(self, var: Var) -> Any:
        """The data for a copy of `var` that requires grad under this interceptor, but not outside it."""
        return var.data

    # Values that pass to or from Python

    def concrete(self, data: Any) -> np.ndarray:
        """An array that the data could be in this run. Nothing checks that it is the same in another."""
        return data

    def observe(self, data: Any) -> np.ndarray:
        """The array that the data is, for Python to branch on. A trace adds a guard that it stays the same."""
        return data

    def is_captured_constant(self, data: Any) -> bool:
        """Whether a trace computed the data from captured tensors alone, none of which requires grad."""
        return self.parent is not None and self.parent.is_captured_constant(data)

    def host_input(
        self,
        function: Callable[..., np.ndarray],
        arguments: tuple[Any, ...],
        shape: Shape,
        generator: Rewindable | None = None,
    ) -> Any:
        """The data of the fresh array `function(*arguments)`, which may draw from `generator`.

        A trace makes it an input of the graph, and each replay calls `function` again.
        """
        return function(*arguments)

    def draw(self, draw: Draw) -> Tensor:
        """A random tensor."""
        return draw.made()

    # Calls of an `sj.Function`

    def apply_function(self, call: FunctionCall) -> Any:
        """What `Function.apply` returns."""
        return call.run_inline()

    def link_function(self, call: FunctionCall, node: FunctionNode | None, datas: dict[int, Any]) -> dict[int, Any]:
        """The data of an inline call's results, by position, such that gradients taken outside use its backward too."""
        return datas

    def run_backward(self, function: Any, context: Context, cotangents: Sequence[Tensor | None]) -> Any:
        """What the function's backward returns."""
        return function.backward(context, *cotangents)


EAGER = Interceptor()

# The top of this thread's stack. It holds None in place of `EAGER`, so that hot paths can skip dispatch with one test.
# Only they read it directly.
INTERCEPTOR: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


class intercepting(Mode, variables=(INTERCEPTOR, JUDGE)):
    """Runs a block with this interceptor on top of the stack. With None, the block runs eagerly."""

    def _switch(self) -> None:
        interceptor = self._value or EAGER
        INTERCEPTOR.set(None if interceptor is EAGER else interceptor)
        JUDGE.set(interceptor.tracer)


def innermost() -> Interceptor:
    return INTERCEPTOR.get() or EAGER


def is_intercepted() -> bool:
    """Whether a trace, a `vmap` or a sandbox is running."""
    return INTERCEPTOR.get() is not None


def under_vmap() -> bool:
    return innermost().is_mapped


def in_compiled_function() -> bool:
    """Whether the Python body of a compiled function is running, to be traced or as `verify`'s reference."""
    return (interceptor := INTERCEPTOR.get()) is not None and interceptor.in_compiled_function


def is_tracing() -> bool:
    """Whether a graph is being built, with or without a `vmap` inside it."""
    return JUDGE.get() is not None


running_tracer = cast("Callable[[], SymbolicTrace | None]", JUDGE.get)
