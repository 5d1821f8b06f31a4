"""Records a step for sizes that vary, by a *rehearsal*: a run on fake tensors, which have symbolic sizes and no data.

PyTorch's symbols note each assumption that the step or an operator makes of a size, and those become guards. Unlike a
run on real tensors, a rehearsal is not the call's result. It changes nothing, and is abandoned at the first obstacle,
after which each set of sizes gets a trace of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from stagejit.closure.captured.observer import StopTracing
from stagejit.interop.torch.capture import makes_new_tensors, with_eager_strides
from stagejit.interop.torch.fallback import reason_of
from stagejit.interop.torch.operators import LOWERINGS
from stagejit.interop.torch.step.events import checked_at, mapped
from stagejit.interop.torch.step.guards import describe
from stagejit.interop.torch.step.recorder import Recorder
from stagejit.interop.torch.step.sizes import Sizes
from stagejit.interop.torch.step.tracing import Refusal, Trace, Tracing
from stagejit.trees import flatten, unflatten

_NEEDS_A_NUMBER = "it needs a size as a plain number, as len() and batch norm do; use .shape[0] for len()"
_QUERIES = ("sym_", "is_", "size.", "stride.", "numel.", "dim.")  # fake tensors answer these through the dispatcher


@contextmanager
def _unprofiled() -> Iterator[None]:
    """On Python 3.11 a profile function watches the step. Fake tensors run much Python, none of it the user's."""
    watcher = sys.getprofile() if sys.version_info < (3, 12) else None
    if watcher:
        sys.setprofile(None)
    try:
        yield
    finally:
        if watcher:
            sys.setprofile(watcher)


class _FakeRecorder(Recorder):
    """Gives each operator fake twins of the real tensors among its operands, so that it can't write to those."""

    is_rehearsal = True

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self._mode = mode
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the `id` of the real one, which is first
        self._originals: dict[int, torch.Tensor] = {}  # by the `id` of the twin
        self.undo = ExitStack()

    def refuse(self, reason: str) -> None:
        super().refuse(reason)
        raise StopTracing

    def check_value(self, tensor: torch.Tensor) -> None:
        self.refuse("it reads a tensor's values")

    def pin_offset(self, tensor: torch.Tensor) -> None:
        self.refuse("it depends on where a tensor lies in memory")

    def describe(self, tensor: torch.Tensor) -> Any:
        return describe(tensor, (torch.Tensor, torch.nn.Parameter, FakeTensor))

    def _add_external(self, ref: Any, tensor: torch.Tensor) -> None:
        super()._add_external(ref, tensor)
        if not tensor.is_leaf and tensor.retains_grad:
            self.refuse("it is given a tensor that retains its gradient")
        self.undo.callback(torch._C._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))
        if tensor.is_leaf:
            self.undo.callback(tensor.requires_grad_, tensor.requires_grad)
            self.undo.callback(setattr, tensor, "grad", tensor.grad)

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._twins:
            with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes(), self._mode:
                twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            self._twins[id(tensor)], self._originals[id(twin)] = (tensor, twin), tensor
        return self._twins[id(tensor)][1]

    def _storage_of(self, tensor: torch.Tensor) -> int:
        return super()._storage_of(self._twin(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_query = getattr(op, "namespace", None) == "prim" or op.__name__.startswith(_QUERIES)
        if not is_query:
            return super().__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.aten.is_nonzero.default:
            self.refuse("it reads a tensor's values")
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.lift_fresh.default or op.namespace == "profiler":
            return op(*args, **kwargs)
        if not self.recording.sizes.is_general:
            self.refuse(_NEEDS_A_NUMBER)
        args, kwargs = mapped(self._twin, (args, kwargs), torch.Tensor)
        with _unprofiled(), self._mode:
            result = op(*args, **kwargs)
            if op in LOWERINGS and result is not None and makes_new_tensors(op):
                result = with_eager_strides(result, op, args, kwargs)
        return mapped(lambda x: self._originals.get(id(x), x), result, torch.Tensor)


def rehearse(
    fn: Callable[..., Any], args: Any, kwargs: Any, varying: Mapping[int, Sequence[bool]], strangers: dict[int, Any]
) -> Trace | str:
    """The trace, or the reason why there is none. `varying` flags the axes of some of the flattened arguments."""
    sizes, (leaves, tree) = Sizes(), flatten((args, kwargs))
    mode, given = FakeTensorMode(shape_env=sizes.environment), list(leaves)
    for position, axes in varying.items():
        real = given[position]
        is_plain = type(real) is torch.Tensor and real.is_contiguous() and real.is_leaf and real.grad is None
        if not is_plain or sum(x is real for x in given) > 1:
            return "an argument whose size changes isn't contiguous, has a history, or is passed twice"
        with mode:
            fake = torch.empty(sizes.shape_for(position, real.shape, axes), dtype=real.dtype)
        leaves[position] = fake.requires_grad_(real.requires_grad)
    recorder = _FakeRecorder(mode)
    recorder.recording.sizes = sizes
    fake_args, fake_kwargs = unflatten(tree, iter(leaves))
    tracing = Tracing(fn, fake_args, fake_kwargs, dict(strangers), recorder)
    try:
        # Composite operators that are written in C++ would fix the sizes.
        with recorder.undo, enable_python_dispatcher():
            _, outcome = tracing.run()
    except (Exception, StopTracing) as error:
        return recorder.refusal or tracing.state.hazard() or reason_of(error)
    finally:
        tracing.state.undo()
    if isinstance(outcome, Refusal):
        return outcome.reason
    if line := next(filter(None, map(checked_at, outcome.recording.events)), None):
        return f"{line}: a size or a number depends on data"
    return outcome if sizes.is_general else _NEEDS_A_NUMBER
