"""The step of one of `torch.optim`'s learning-rate schedulers, which a replay calls again as it does an optimiser's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

from torch.optim import lr_scheduler

from stagejit.closure.captured.facts import Fact
from stagejit.interop.torch.fallback import LeftToPyTorchError
from stagejit.interop.torch.step import optimisers
from stagejit.interop.torch.step.events import OptimiserStep
from stagejit.interop.torch.step.recorder import Recorder

_CLASSES: list[Any] = [
    x for x in vars(lr_scheduler).values() if isinstance(x, type) and issubclass(x, lr_scheduler.LRScheduler)
]
_PROGRESS = ("last_epoch", "_last_lr", "_step_count", "T_cur", "T_i")  # the attributes that their steps assign to


def is_stock(value: Any) -> bool:
    """Whether it and its optimiser are PyTorch's own, and its step takes no argument."""
    kind = type(value)
    return kind in _CLASSES and kind is not lr_scheduler.ReduceLROnPlateau and optimisers.is_stock(value.optimizer)


def require_unread(scheduler: Any, facts: Iterable[Fact]) -> None:
    """Raises if the step's own code may read what the scheduler's step sets, even if that has not changed yet.

    The guards run before a replay, so on the call in which the learning rate first drops they would still pass.
    """
    groups = set(map(id, scheduler.optimizer.param_groups))
    for fact in facts:
        is_progress = is_stock(fact.holder) and fact.holder.optimizer is scheduler.optimizer and fact.key in _PROGRESS
        if is_progress or (id(fact.holder) in groups and fact.key == "lr"):
            raise LeftToPyTorchError(f"it steps a scheduler and can read {fact.path}; do one of those outside the step")


@contextmanager
def diverting_steps(handler: Callable[[Any, Callable[[], None]], None]) -> Iterator[None]:
    """In this block a stock scheduler's `step()` calls `handler(scheduler, step)`. Schedulers have no hooks."""

    def diverted(scheduler: Any, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        step = partial(original, scheduler, *args, **kwargs)
        handler(scheduler, step) if is_stock(scheduler) and not (args or kwargs) else step()

    with ExitStack() as stack:
        for kind in [x for x in _CLASSES if "step" in vars(x)]:
            stack.enter_context(patch.object(kind, "step", partialmethod(diverted, kind.step)))
        yield


def record_step(recorder: Recorder, scheduler: Any, step: Callable[[], None]) -> None:
    if not (recorder.is_recording and recorder.is_on_this_thread):
        return step()
    recorder.attempt(optimisers.require_settings_kept, recorder, optimiser := scheduler.optimizer)
    recorder.is_paused = True  # if the step raises, this stays set, and the recording is refused
    if not recorder.is_rehearsal:
        step()
    recorder.is_paused = False
    recorder.recording.events.append(OptimiserStep(optimiser, optimisers.settings_of(optimiser), scheduler))
