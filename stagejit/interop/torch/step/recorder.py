"""Records the ATen operators of a step while PyTorch runs it on real tensors.

The run is the call's result, so the recorder never interrupts it. When it meets something that a replay couldn't
repeat, it notes the reason and lets the rest of the step run unrecorded.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from stagejit.closure.captured.frames import author_of_frame, line_of
from stagejit.closure.captured.libraries import Author
from stagejit.interop.torch.fallback import LeftToPyTorchError, reason_of
from stagejit.interop.torch.operators import DECOMPOSITIONS, LOWERINGS, VIEWS
from stagejit.interop.torch.operators.table import dtype_problem
from stagejit.interop.torch.records import CPU, Ref
from stagejit.interop.torch.step.events import (
    External,
    Operation,
    Recording,
    SetGrads,
    ValueCheck,
    has_free_size,
    leaves_of,
    mapped,
    root_of,
    tracking_of,
)
from stagejit.interop.torch.step.guards import Description, describe
from stagejit.interop.torch.step.guide import Guide

aten = torch.ops.aten

# The unsafe operators return views without telling autograd. An efficient tensor of zeros has no memory.
_RECORDED_AS = {
    aten._is_all_true.default: aten.all.default,
    aten._is_any_true.default: aten.any.default,
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten._efficientzerotensor.default: aten.zeros.default,
}
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_UNKNOWN = object()


def users_frame() -> FrameType:
    """The innermost frame that is neither ours nor PyTorch's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and (
        author_of_frame(frame) is not Author.USER or frame.f_code.co_filename[0] == "<"
    ):
        frame = frame.f_back
    return frame


def users_line() -> str:
    return line_of(users_frame())


@contextmanager
def unprofiled() -> Iterator[None]:
    """On Python 3.11 a profile function watches the step, and would slow down code that isn't the user's."""
    watcher = sys.getprofile() if sys.version_info < (3, 12) else None
    if watcher:
        sys.setprofile(None)
    try:
        yield
    finally:
        if watcher:
            sys.setprofile(watcher)


def is_answered_by_data(op: Any, args: Any) -> bool:
    """Whether fake tensors can't give the operator's result, or can't give its size."""
    return isinstance(op, torch._ops.OpOverload) and (
        torch.Tag.data_dependent_output in op.tags or has_free_size(op, args)
    )


def content_of(tensor: torch.Tensor) -> bytes:
    with _disable_current_modes():
        dense = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        return dense.view(torch.uint8).numpy().tobytes()


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    return [(at, x.name) for at, x in enumerate(op._schema.arguments) if x.alias_info and x.alias_info.is_write]


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if op is aten.native_batch_norm.default:  # its schema doesn't say that it updates the running statistics
        return list(args[3:5]) if args[5] else []
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op)]


@cache
def _loses_version_rises(op: Any) -> bool:
    """A foreach operator leaves the version counters to the operators that it calls, which skip them under a mode."""
    return isinstance(op, torch._ops.OpOverload) and op.name().startswith("aten::_foreach_")


@cache
def _decomposition(op: Any) -> Any:
    """Autograd decomposes a composite operator before it gets here, except inside another decomposition."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    return DECOMPOSITIONS.get(op, op.decompose if is_composite else None)


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True
    is_rehearsal = False  # whether it runs on fake tensors, as in `rehearsal.py`
    passes_need_watching = True  # whether a backward pass may run the user's code, and so read state

    def __init__(self) -> None:
        super().__init__()
        self.recording, self.guide = Recording(), Guide()
        self.refusal: str | None = None  # why the step can't be replayed, with its line
        self.is_paused = False
        self.open_passes = 0
        self.has_passes = False
        self.unversioned: set[Ref] = set()  # the results of `.data`, writes to which autograd doesn't notice
        self.gradient_storages: set[int] = set()  # of the results of `autograd.grad`, which may share memory
        self.wrote_unversioned = False
        self.generators: list[torch.Generator] = []
        self._refs: dict[int, tuple[Ref, torch.Tensor]] = {}  # the tensors stay alive, since their `id`s name them
        self._by_storage: dict[int, list[tuple[Ref, torch.Tensor]]] = {}
        self._borrowed: dict[int, tuple[torch.Tensor, bytes]] = {}  # by storage, the tensors on an ndarray's memory
        self._grads: dict[Ref, Any] = {}  # for each external whose `.grad` was used, what a replay has set it to
        # By storage, for each mask that has indexed a tensor: its content then, and the positions where it was true.
        self._positions: dict[int, dict[Ref, tuple[bytes | None, Any]]] = {}
        self._is_decomposing = False
        self._thread = threading.get_ident()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operator would import Dynamo, which takes seconds."""
        return False

    @property
    def is_recording(self) -> bool:
        return self.refusal is None and not self.is_paused

    @property
    def is_on_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{users_line()}: {reason}"

    def needs_engine(self, reason: str) -> None:
        self.recording.needs_engine = self.recording.needs_engine or reason

    # Tensors

    def is_known(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._refs

    def describe(self, tensor: torch.Tensor) -> Any:
        return describe(tensor)

    def _storage_of(self, tensor: torch.Tensor) -> int:
        return tensor.untyped_storage()._cdata

    def _add_external(self, ref: Ref, tensor: torch.Tensor) -> None:
        self.recording.externals[ref] = External(tensor, Description(*self.describe(tensor)), tensor._version)

    def _new_ref(self, tensor: torch.Tensor) -> Ref:
        if self.describe(tensor) is None:
            raise LeftToPyTorchError("it uses a tensor that is not a plain dense one on the CPU")
        storage = self._storage_of(tensor)
        ref = Ref(tensor.dtype, tuple(tensor.shape), tensor.stride(), storage, CPU, dtype_problem(tensor))
        self._refs[id(tensor)] = ref, tensor
        self._by_storage.setdefault(storage, []).append((ref, tensor))
        return ref

    def ref(self, tensor: torch.Tensor) -> Ref:
        """The tensor's `Ref`. One that no recorded operator has returned is an external."""
        if id(tensor) in self._refs:
            return self._refs[id(tensor)][0]
        ref = self._new_ref(tensor)
        first, *_ = relatives = self._by_storage[ref.storage]
        if first[0] is ref or first[0] in self.recording.externals:
            self._add_external(ref, tensor)
            ref.problem = "a lazily conjugated tensor is not supported" if tensor.is_conj() else ref.problem
            return ref
        # Autograd makes shallow copies of tensors without calling an operator, as when it unpacks a saved one.
        layout = ref.dtype, ref.shape, ref.strides, tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
        for other, twin in relatives[:-1]:
            if (
                other.dtype,
                other.shape,
                other.strides,
                twin.storage_offset(),
                twin.is_conj(),
                twin.is_neg(),
            ) == layout:
                ref.view_of = Operation(aten.detach.default, (other,), {}, ref, False, is_view=True)
                return ref
        raise LeftToPyTorchError("it uses a view that no operator has taken")

    def pin_offset(self, tensor: torch.Tensor) -> None:
        if external := self.recording.externals.get(root_of(self.ref(tensor))):
            external.offset = external.tensor.storage_offset()

    def check_value(self, tensor: torch.Tensor) -> None:
        self.require_unchanged(ref := self.ref(tensor))
        self.recording.events.append(ValueCheck(ref, content_of(tensor), users_line()))

    def _check_number(self, tensor: torch.Tensor) -> None:
        """The step is about to read the tensor's one element."""
        self.check_value(tensor)

    def is_borrowed(self, ref: Ref) -> bool:
        """Whether the step made it on an ndarray's memory, which a replay replaces by a constant."""
        return ref.storage in self._borrowed

    def require_unchanged(self, ref: Ref) -> None:
        if (borrowed := self._borrowed.get(ref.storage)) and content_of(borrowed[0]) != borrowed[1]:
            raise LeftToPyTorchError("it writes to an ndarray that shares its memory with a tensor")

    # `.grad`

    def note_grad_read(self, tensor: torch.Tensor) -> None:
        externals = self.recording.externals
        if (ref := self.ref(tensor)) in externals and ref not in self._grads:
            grad = self._grads[ref] = tensor.grad if tensor.is_leaf else None
            if grad is None:
                externals[ref].has_no_grad = True
            else:
                externals[self.ref(grad)].grad_of.append(ref)

    def note_grad_set(self, tensor: torch.Tensor) -> None:
        if (ref := self.ref(tensor)) in self.recording.externals:
            self._grads[ref] = _UNKNOWN

    def flush_grads(self) -> None:
        """Adds an event for each `.grad` that has changed, before code that isn't recorded can see it."""
        now = {ref: self.recording.externals[ref].tensor.grad for ref in self._grads}
        changed = {ref: x if x is None else self.ref(x) for ref, x in now.items() if x is not self._grads[ref]}
        if any(now[ref] is not None and now[ref].requires_grad for ref in changed):
            raise LeftToPyTorchError("it leaves a .grad that requires grad; use torch.autograd.grad instead")
        self._grads = now
        self.recording.events.append(SetGrads(changed))

    # Operators

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An operator from outside ATen may be written in Python, and read state that needs a guard.
        with (
            torch._C.DisableTorchFunction(),
            unprofiled() if getattr(op, "namespace", None) == "aten" else nullcontext(),
        ):
            if not self.is_recording or getattr(op, "namespace", None) == "profiler":
                return self._run_with_versions(op, args, kwargs)
            if op in _INDEXING and (op is aten.index.Tensor or args[2].ndim):  # one value is put by a plain `where`
                args = (args[0], self._without_masks(args[0], args[1]), *args[2:])
            operation, states = self.attempt(self._before, op, args, kwargs) or (None, None)
            try:
                result = self._run_with_versions(op, args, kwargs)
            except Exception as error:  # this reason is shown only if the step catches the error, or is a rehearsal
                self.refuse(f"{op} raised {reason_of(error)}")
                raise
            if operation:
                self.attempt(self._after, operation, states, args, kwargs, result)
            return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if self.is_recording and is_answered_by_data(op, args):
            asked = aten.nonzero.default if op is aten.masked_select.default else op  # as its stand-in will ask
            self.guide.answers[users_line(), asked].append(mapped(lambda x: [*x.shape], result, torch.Tensor))
        return result

    def _without_masks(self, tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
        """Replaces each mask by the positions where it is true, as PyTorch's own kernels do.

        Then only `nonzero` runs in PyTorch, and no gradient passes through that.
        """
        expanded: list[Any] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                expanded.append(index)
            elif not index.ndim or index.shape != tensor.shape[len(expanded) :][: index.ndim]:
                return indices  # for PyTorch to report
            elif (mask := self.attempt(self.ref, index)) is None:
                return indices
            else:
                known = self._positions.setdefault(mask.storage, {})
                content = None if self.is_rehearsal else content_of(index)
                if mask not in known:
                    with self:
                        known[mask] = content, aten.unbind.int(aten.nonzero.default(index), 1)
                elif known[mask][0] != content:
                    self.refuse("it changes a mask through an ndarray or another tensor on the same memory")
                    return indices
                expanded += known[mask][1]
        return expanded

    def _run_with_versions(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self._run(op, args, kwargs)
        if _loses_version_rises(op):
            torch.autograd.graph.increment_version(list(leaves_of(_written(op, args, kwargs), torch.Tensor)))
        return result

    def attempt(self, function: Any, *args: Any) -> Any:
        """Does a piece of the recording. No failure of ours may disturb the step, so each becomes a refusal."""
        if not self.is_recording:
            return None
        try:
            return function(*args)
        except Exception as error:
            return self.refuse(reason_of(error))

    def _before(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Operation, Any] | None:
        if not isinstance(op, torch._ops.OpOverload) or any(True for _ in leaves_of(args, torch.ScriptObject)):
            raise LeftToPyTorchError(f"{op} can't be replayed")
        tensors = list(leaves_of((args, kwargs), torch.Tensor))
        if str(kwargs.get("device") or (tensors and tensors[0].device)) == "meta":
            return None  # it only works out a shape
        if op is aten.lift_fresh.default and not self.is_known(args[0]):  # a literal, which becomes a constant
            return Operation(aten.clone.default, (args[0].clone(),), {}, None, False, users_line()), None
        if op is aten._local_scalar_dense.default:
            self._check_number(args[0])
            return None
        if op is aten._pack_padded_sequence.default:  # no tag says that the lengths decide the sizes of its results
            self.check_value(args[1])
        in_engine = torch._C._current_graph_task_id() != -1
        if in_engine and not self.open_passes:
            raise LeftToPyTorchError("it runs a backward pass from TorchScript or C++")
        given, named = mapped(self.ref, (args, kwargs), torch.Tensor)
        operation = Operation(_RECORDED_AS.get(op, op), given, named, None, torch.is_grad_enabled(), users_line())
        operation.is_in_backward = self.open_passes > 0
        operation.written = list(leaves_of(_written(op, given, named), Ref))
        if operation.grad_enabled and not self._is_decomposing and op is not aten.detach.default:
            operation.tracking = {self.ref(x): tracking_of(x) for x in tensors}
        for ref in operation.operands:
            self.require_unchanged(ref)
        if "as_strided" in op.__name__:
            self.pin_offset(args[0])
        generator = next(leaves_of((args, kwargs), torch.Generator), torch.default_generator)
        may_draw = torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"
        return operation, (generator, content_of(generator.get_state())) if may_draw else None

    def _after(self, operation: Operation, states: Any, args: Any, kwargs: Any, result: Any) -> None:
        op = operation.op
        # Whether an operator such as `rrelu` draws depends on its data. One that we lower draws only for dropout.
        if states and (
            (op.namespace == "aten" and op not in LOWERINGS) or content_of(states[0].get_state()) != states[1]
        ):
            operation.generator = states[0]
            self.generators.append(states[0])
        if torch.Tag.inplace_view in op.tags:
            return self._reshaped_in_place(operation, result)
        self._note_writes(operation, args, kwargs)
        if op is aten.native_batch_norm.default and not args[5]:  # its backward reads the statistics as they are then
            self.unversioned.update(leaves_of(operation.args[3:5], Ref))
        if not (operation.written or operation.generator) and self._decompose(operation, args, kwargs, result):
            return
        fresh = [x for x in leaves_of(result, torch.Tensor) if not self.is_known(x)]
        for ref in map(self._new_ref, fresh):
            if len(self._by_storage[ref.storage]) > 1:
                if not isinstance(operation.args[0], Ref) or operation.args[0].storage != ref.storage:
                    raise LeftToPyTorchError(f"the results of {op} share memory")
                ref.view_of, operation.is_view = operation, True
        operation.result = mapped(self.ref, result, torch.Tensor)
        if op is aten.clone.default and result is args[0] and not result.untyped_storage().resizable():
            self._borrowed[operation.result.storage] = result, content_of(result)
        if fresh or operation.written or not isinstance(result, torch.Tensor):
            self.recording.events.append(operation)

    def _reshaped_in_place(self, operation: Operation, result: torch.Tensor) -> None:
        """An operator such as `squeeze_` is recorded as a view, which the tensor stands for from then on."""
        if operation.op not in VIEWS or operation.args[0] in self.recording.externals:
            raise LeftToPyTorchError(f"{operation.op} can't be replayed")
        operation.op, operation.written, operation.is_view = VIEWS[operation.op], [], True
        operation.result = self._new_ref(result)
        operation.result.view_of = operation
        self.recording.events.append(operation)

    def _note_writes(self, operation: Operation, args: Any, kwargs: Any) -> None:
        for ref in operation.written:
            tensor = next(x for x in leaves_of((args, kwargs), torch.Tensor) if self.ref(x) is ref)
            if (tuple(tensor.shape), tensor.stride()) != (ref.shape, ref.strides):
                raise LeftToPyTorchError(f"{operation.op} resizes its result")
            if self.is_borrowed(ref):
                raise LeftToPyTorchError("it writes to a tensor that shares its memory with an ndarray")
            self._positions.pop(ref.storage, None)
            if ref.storage in self.gradient_storages and not operation.is_in_backward:
                self.needs_engine("it writes to a result of autograd.grad")
            self.wrote_unversioned |= root_of(ref, self.unversioned) in self.unversioned
            if root_of(ref) in self.recording.externals:
                self.recording.written.add(root_of(ref))

    def _decompose(self, operation: Operation, args: Any, kwargs: Any, result: Any) -> bool:
        """Records the operators that this one is made of, by running them too, if it is one that we decompose."""
        decomposition = _decomposition(operation.op)
        if decomposition is None or not isinstance(result, torch.Tensor) or self.is_known(result):
            return False
        if any(ref.problem for ref in operation.operands) or self._storage_of(result) in self._by_storage:
            return False
        events, was_decomposing = self.recording.events, self._is_decomposing
        for ref, tracking in operation.tracking.items():  # an empty view, whose only use is to carry the tracking
            events.append(Operation(aten.alias.default, (ref,), {}, None, True, tracking={ref: tracking}, is_view=True))
            events[-1].is_in_backward = operation.is_in_backward  # type: ignore[union-attr]
        self._is_decomposing = True
        try:
            with self:
                twin = decomposition(*args, **kwargs)
        finally:
            self._is_decomposing = was_decomposing
        operation.op, operation.args, operation.kwargs = aten.clone.default, (self.ref(twin),), {}
        operation.result, operation.tracking = self._new_ref(result), {}
        events.append(operation)
        return True
