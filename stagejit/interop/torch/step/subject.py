"""A call of a compiled step, as `sj.verify` runs it.

If its results can be differentiated, it is checked like any other function on PyTorch's tensors. If instead it fills
`.grad`, those gradients are compared with eager's, along with its results. An optimiser's step is PyTorch's own code
on both sides, so it is given no parameters for as long as each run lasts, and its scheduler stands still.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stagejit.interop.torch.step.events import Operation, leaves_of, mapped
from stagejit.interop.torch.step.function import CompiledStep
from stagejit.interop.torch.step.optimisers import leave_out_parameters
from stagejit.interop.torch.step.planning import InPyTorch
from stagejit.interop.torch.step.schedulers import diverting_steps
from stagejit.interop.torch.subject import TorchSubject
from stagejit.verification.report import Report
from stagejit.verification.subject import Orders, Point, Sweep

_RUNS_BEFORE_A_HIT = 4


def _counted(operations: list[Any]) -> Counter[str]:
    return Counter(x.op.__name__.partition(".")[0] for x in operations if isinstance(x, Operation) and not x.is_view)


class StepSubject(TorchSubject):
    def __init__(
        self,
        step: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        loss_fn: Callable[..., Any] | None,
        report: Report,
    ) -> None:
        self._original, self._given_arguments = step.__wrapped__, (args, kwargs)
        self._optimisers: set[torch.optim.Optimizer] = set()
        self._has_gradients_only = self._returned_tracked = False
        self._step = CompiledStep(self._original)  # the checks' own, so that they use up none of the user's traces
        stand_in: Any = SimpleNamespace(_orig_mod=self._original)
        super().__init__(stand_in, args, kwargs, loss_fn, report)

    def _require_compiled_operators(self) -> None:
        """Also finds out what there is to check."""
        is_tracked: list[bool] = []

        @contextmanager
        def looking() -> Iterator[None]:
            yield
            is_tracked.extend(x.is_leaf and x.grad is not None for x in self._captured.values())

        with self._eagerly():
            self._run(self.given, Sweep(0), inside=looking(), has_loss=False)
        if any(is_tracked) or self._optimisers or not self._returned_tracked:
            self._has_gradients_only, self.report.nderivs = True, 0
        self.compiled(self.given, Sweep(0))
        entry = next(self._step.entries())
        self.report.operators = _counted(entry.trace.recording.events)
        self.report.uncompiled = _counted([x.operation for x in entry.plan.steps if isinstance(x, InPyTorch)])

    def _find_captured(self, known: list[torch.Tensor]) -> list[torch.Tensor]:
        with self._without_updates() as disarm, register_optimizer_step_pre_hook(lambda found, *_: disarm(found)):
            return super()._find_captured(known)

    @contextmanager
    def _without_updates(self) -> Iterator[Callable[[torch.optim.Optimizer], None]]:
        with ExitStack() as stack, diverting_steps(lambda *_: None):

            def disarm(optimiser: torch.optim.Optimizer) -> None:
                self._optimisers.add(optimiser)
                leave_out_parameters(optimiser, stack)

            for optimiser in self._optimisers:
                disarm(optimiser)
            yield disarm

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        self._function = self._original
        with super()._eagerly():
            yield

    def _call(self, replaced: dict[int, torch.Tensor]) -> Any:
        with self._without_updates():
            returned = super()._call(replaced)
        # A plain number would have to match exactly, and the `.item()` of a loss differs by rounding.
        returned = mapped(self._as_tensor, returned, float) if list(leaves_of(returned, float)) else returned
        self._returned_tracked = any(x.requires_grad for x in leaves_of(returned, torch.Tensor))
        if not self._has_gradients_only:
            return returned
        grads = {f"{name}.grad": x.grad for name, x in self._captured.items() if x.is_leaf and x.grad is not None}
        return {"returned": mapped(torch.Tensor.detach, returned, torch.Tensor), **grads}

    def _as_tensor(self, number: float) -> torch.Tensor:
        """Its dtype sets the tolerance, so it is that of the least precise tensor that the step uses."""
        tensors = [*leaves_of(self._given_arguments, torch.Tensor), *self._captured.values()]
        dtypes = [x.dtype for x in tensors if x.is_floating_point()]
        return torch.tensor(number, dtype=min(dtypes, key=lambda x: x.itemsize, default=torch.float64))

    def compiled(self, point: Point, sweep: Sweep) -> Orders:
        self._function = self._step
        hits = self._step.hits
        for _ in range(_RUNS_BEFORE_A_HIT):
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                orders = self._run(point, sweep)
            if self._step.hits > hits:
                return orders
        raise self._never_hit(self._step.jit_debug_info().splitlines()[-1])
