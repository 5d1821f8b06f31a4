"""The step of one of `torch.optim`'s learning-rate schedulers, which a replay calls again as it does an optimiser's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

from torch.optim import lr_scheduler

from stagejit.interop.torch.step import optimisers
from stagejit.interop.torch.step.events import OptimiserStep
from stagejit.interop.torch.step.recorder import Recorder

_CLASSES: list[Any] = [
    x for x in vars(lr_scheduler).values() if isinstance(x, type) and issubclass(x, lr_scheduler.LRScheduler)
]


def is_stock(value: Any) -> bool:
    """Whether it and its optimiser are PyTorch's own, and its step takes no argument."""
    kind = type(value)
    return kind in _CLASSES and kind is not lr_scheduler.ReduceLROnPlateau and optimisers.is_stock(value.optimizer)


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
