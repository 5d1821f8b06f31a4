"""A trace that is ready to run: its compiled first stage, and the generated functions that guard and replay it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stagejit.backends import backend_for
from stagejit.closure.captured.state import CapturedState
from stagejit.closure.compiled_stage import CompiledStage
from stagejit.closure.nested_writer import NestedWriter, Nesting
from stagejit.closure.replay_writer import Fallback, Match, ReplayWriter
from stagejit.closure.signature import ArrayKind, Signature
from stagejit.closure.slow_calls import CompileClock
from stagejit.devices import common_device
from stagejit.eager.handle import read
from stagejit.eager.tensor import Tensor
from stagejit.ir.sizes import symbols_in
from stagejit.stages.stage import Options, Stage
from stagejit.tracing.effects import RequireGrad
from stagejit.tracing.records import Traced
from stagejit.trees import flatten

__all__ = ["Fallback", "Match", "Replay", "operands_of"]


def operands_of(traced: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The operands of the call that was traced."""
    return [*(x for x in flatten((args, kwargs))[0] if isinstance(x, Tensor | np.ndarray)), *traced.captured]


class Replay:
    """`run(args, kwargs, probe)` gives the call's result, a `Miss` or a `Fallback`. Only the first changes anything.

    A *probe* stops after the guards, and gives a `Match` or a `Miss`. A replay honours every effect, since it runs
    the effect's own guard and commit.

    signature, operands: those of a call that it is to serve. It serves all others of the same kinds.
    state: guards what the function captured, and fetches each captured tensor from where it was found. Without it,
        the captured tensors are always the ones that were traced.
    """

    def __init__(
        self,
        traced: Traced,
        signature: Signature,
        operands: Sequence[Any],
        options: Options,
        state: CapturedState | None = None,
        clock: CompileClock | None = None,
    ) -> None:
        self.traced, self.signature, self.state = traced, signature, state
        self.is_general = bool(symbols_in(traced.shapes) or traced.numbers)  # it serves many sizes or numbers
        self._kinds = [ArrayKind.of(x) for x in operands]
        self._keys = state.keys if state else frozenset()
        self._keyed = {at: x for at, x in enumerate(operands) if isinstance(x, Tensor) and x in self._keys}

        started = {effect.operand for effect in traced.effects_of(RequireGrad)}
        requires_grad = [
            x.operand is not None
            and (self._kinds[x.operand].requires_grad or (x.requires_grad and x.operand in started))
            for x in traced.inputs
        ]
        device = common_device([read(x).data for x in operands if isinstance(x, Tensor)])
        options = replace(options, backend=backend_for(device, options.backend))
        self.compiled = CompiledStage(Stage(traced.graph, requires_grad, options), clock=clock)
        self.run = self._generate(ReplayWriter(traced, self.compiled))
        self._nested: dict[Nesting, Callable[..., Any]] = {}

    def run_nested(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`run`, for a call under `vmap` or in a trace. An effect that can't be honoured there gives a `Fallback`."""
        nesting = Nesting.now()
        if nesting not in self._nested:
            self._nested[nesting] = self._generate(NestedWriter(self.traced, self.compiled, nesting))
        return self._nested[nesting](args, kwargs)

    def _generate(self, writer: ReplayWriter) -> Callable[..., Any]:
        writer.guard_arguments(self.signature)
        writer.guard_keys(self._keys, self._keyed)
        found = self.state.guard(writer) if self.state else {}
        writer.guard_captured(self._kinds[self.traced.argument_count :], found)
        writer.write_body()
        return writer.build()
