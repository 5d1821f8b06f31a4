"""Records a step for sizes that vary, by a *rehearsal*: a run on fake tensors, which have symbolic sizes and no data.

PyTorch's symbols note each assumption that the step or an operator makes of a size, and those become guards. Unlike a
run on real tensors, a rehearsal is not the call's result. It repeats an earlier call (`guide.py`), changes nothing, and
is abandoned at the first obstacle, after which each set of sizes gets a trace of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from stagejit.closure.captured.observer import StopTracing
from stagejit.interop.torch.capture import makes_new_tensors, with_eager_strides
from stagejit.interop.torch.fallback import reason_of
from stagejit.interop.torch.operators import LOWERINGS
from stagejit.interop.torch.step.events import Operation, ValueCheck, leaves_of, mapped
from stagejit.interop.torch.step.guards import describe
from stagejit.interop.torch.step.guide import Guide
from stagejit.interop.torch.step.recorder import Recorder, content_of, is_answered_by_data, unprofiled, users_line
from stagejit.interop.torch.step.sizes import Sizes, sizes_as_numbers
from stagejit.interop.torch.step.stand_ins import standing_in
from stagejit.interop.torch.step.tracing import Refusal, Trace, Tracing
from stagejit.trees import flatten, unflatten

aten = torch.ops.aten

_NEEDS_A_NUMBER = "it needs a size as a plain number, as range() does"
_QUERIES = ("sym_", "is_", "size.", "stride.", "numel.", "dim.")  # fake tensors answer these through the dispatcher


class _FakeRecorder(Recorder):
    """Gives each operator fake twins of the real tensors among its operands, so that it can't write to those."""

    is_rehearsal = True

    def __init__(self, mode: FakeTensorMode, sizes: Sizes, guide: Guide) -> None:
        super().__init__()
        self._mode, self.recording.sizes = mode, sizes
        self.passes_need_watching = guide.passes_run_python
        self._answers = {key: answers[::-1] for key, answers in guide.answers.items()}  # the next one is last
        self._late_sizes: list[tuple[int, int, int]] = []  # those of the operator that ran last
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the `id` of the real one, which is first
        self._originals: dict[int, torch.Tensor] = {}  # by the `id` of the twin
        self.undo = ExitStack()

    def refuse(self, reason: str) -> None:
        super().refuse(reason)
        raise StopTracing

    def check_value(self, tensor: torch.Tensor) -> None:
        self.refuse("it reads a tensor's values")

    def _answers_for(self, op: Any) -> list[Any]:
        if not (answers := self._answers.get((users_line(), op))):
            self.refuse(f"it needs the values of a tensor for {op}")
        assert answers is not None
        return answers

    def _check_number(self, tensor: torch.Tensor) -> None:
        number = self._answers_for(aten._local_scalar_dense.default)[-1]
        with torch.utils._python_dispatch._disable_current_modes():
            expected = content_of(torch.tensor(number, dtype=tensor.dtype))
        self.recording.events.append(ValueCheck(self.ref(tensor), expected, users_line()))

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
        if op is aten.is_nonzero.default:
            return bool(self.__torch_dispatch__(aten._local_scalar_dense.default, types, args))
        # This must never refuse: C++ asks in places where an exception would end the process.
        with torch._C.DisableTorchFunction(), unprofiled():
            args = mapped(self._twin, args, torch.Tensor)
            with self._mode:
                return op(*args, **kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default or op.namespace == "profiler":
            return op(*args, **kwargs)
        if not self.recording.sizes.is_general:
            self.refuse(_NEEDS_A_NUMBER)
        answer = self._answers_for(op).pop() if is_answered_by_data(op, args) else None
        if torch.Tag.data_dependent_output in op.tags:
            return answer
        args, kwargs = mapped(self._twin, (args, kwargs), torch.Tensor)
        with self._mode, self._mode.shape_env.ignore_fresh_unbacked_symbols():
            result = op(*args, **kwargs)
            if answer is not None:
                result = self._with_late_sizes(result, answer)
            elif op in LOWERINGS and result is not None and makes_new_tensors(op):
                result = with_eager_strides(result, op, args, kwargs)
        return mapped(lambda x: self._originals.get(id(x), x), result, torch.Tensor)

    def _with_late_sizes(self, result: Any, answer: Any) -> Any:
        """Gives each size that depends on data a symbol whose example is the guide's size.

        PyTorch's own symbols for such sizes have no example, so most operators can't decide anything about them.
        """
        shapes = iter([answer] if isinstance(result, torch.Tensor) else [x for x in answer if isinstance(x, list)])
        count = 0

        def replaced(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal count
            shape, count = next(shapes), count + 1
            if not free_unbacked_symbols(tensor):
                return tensor
            for axis, size in enumerate(tensor.shape):
                if not free_unbacked_symbols(size):
                    shape = [*shape[:axis], size, *shape[axis + 1 :]]
                elif shape[axis] > 1:
                    number, late = self.recording.sizes.late_size(shape[axis])
                    self._late_sizes.append((number, count - 1, axis))
                    shape = [*shape[:axis], late, *shape[axis + 1 :]]
            return torch.empty(shape, dtype=tensor.dtype)

        return mapped(replaced, result, torch.Tensor)

    def _after(self, operation: Operation, *details: Any) -> None:
        operation.late_sizes, self._late_sizes = self._late_sizes, []
        super()._after(operation, *details)
        if any(True for _ in leaves_of(operation.result, torch.SymInt | torch.SymFloat | torch.SymBool)):
            self.refuse(f"{operation.op} gives a number that depends on data")


def rehearse(
    fn: Callable[..., Any],
    call: tuple[Any, Any],
    guide: Guide,
    varying: Mapping[int, Sequence[bool]],
    strangers: dict[int, Any],
) -> Trace | str:
    """The trace, or the reason why there is none. `varying` flags the axes of some of the flattened arguments."""
    sizes, (leaves, tree) = Sizes(), flatten(call)
    mode, given = FakeTensorMode(shape_env=sizes.environment), list(leaves)
    mode.cache_enabled = False  # with symbolic sizes, its cache costs more than it saves
    for position, axes in varying.items():
        real = given[position]
        is_plain = type(real) is torch.Tensor and real.is_contiguous() and real.is_leaf and real.grad is None
        if not is_plain or sum(x is real for x in given) > 1:
            return "an argument whose size changes isn't contiguous, has a history, or is passed twice"
        with mode:
            fake = torch.empty(sizes.shape_for(position, guide.shapes[position], real.shape, axes), dtype=real.dtype)
        leaves[position] = fake.requires_grad_(real.requires_grad)
    recorder = _FakeRecorder(mode, sizes, guide)
    fake_args, fake_kwargs = unflatten(tree, iter(leaves))
    tracing = Tracing(fn, fake_args, fake_kwargs, dict(strangers), recorder)
    try:
        # Composite operators that are written in C++ would fix the sizes.
        with recorder.undo, enable_python_dispatcher(), standing_in(), sizes_as_numbers():
            _, outcome = tracing.run()
    except (Exception, StopTracing) as error:
        return recorder.refusal or tracing.state.hazard() or reason_of(error)
    finally:
        tracing.state.undo()
    if isinstance(outcome, Refusal):
        return outcome.reason
    names = [str(x.op) for x in outcome.recording.events if isinstance(x, Operation)]
    if outcome.recording.highest_order > 2 and any("batch_norm" in name for name in names):
        return "PyTorch's third derivative of batch norm misses a term, which its stand-in has"
    if line := outcome.guide.line_of_difference(guide):
        return f"{line}: it takes another path on tensors without data"
    return outcome if sizes.is_general and sizes.is_in_order else _NEEDS_A_NUMBER
