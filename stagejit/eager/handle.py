"""A tensor's state: a mutable handle on an immutable value, and the views that share it.

A write never changes an array. It gives the handle a new value, so that nothing which the tape has saved can be
overwritten. A view is stored as its base and the movements that lead from there. After a write to either, the view is
out of date, and `read` computes it again.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stagejit.eager.context import GRAD_ENABLED
from stagejit.eager.interception import INTERCEPTOR, Interceptor, innermost, running_tracer
from stagejit.eager.tape import Leaf, Var, plain_apply, record, stopped, with_data
from stagejit.errors import AliasError, GradientError
from stagejit.ir.evaluation import evaluate
from stagejit.ir.layout import Span
from stagejit.ir.primitive import Apply, Attrs, Primitive
from stagejit.ir.types import BOOL, Shape, Type
from stagejit.ops.arithmetic import where
from stagejit.ops.shaping import broadcast, filled, reshape


class Step(NamedTuple):
    """One movement of a view, such as a slice or a transpose, and the shape of the array that it is applied to."""

    primitive: Primitive
    attrs: Attrs
    shape: Shape


Path = tuple["Path", Step] | None  # a linked list, so that a view of a view copies no steps


def steps_of(path: Path) -> list[Step]:
    steps = []
    while path is not None:
        path, step = path
        steps.append(step)
    return steps[::-1]


@dataclass(slots=True, eq=False)
class Storage:
    """The data that a tensor and all of its views share, and the number of writes to it so far.

    It holds no edge, so that a detached view doesn't keep the tape alive.
    """

    data: Any
    version: int = 0


@dataclass(slots=True)
class Sharing:
    """How one handle relates to the others that share its data.

    version: the storage's version when this handle was last brought up to date.
    route: the steps from the storage's data to this handle's.
    base: the tensor whose gradient this view shares. It is None for the storage's first owner and for a detached view.
    path: the steps from the base. They differ from `route` if the base is itself a detached view.
    """

    storage: Storage
    version: int
    route: Path = None
    base: Handle | None = None
    path: Path = None


class Handle:
    """The fields of a `Tensor`. Get its value with `read`, since `_var` may be out of date or need a proxy."""

    __slots__ = ("__weakref__", "_grad", "_interceptor", "_is_parameter", "_parts", "_sharing", "_var", "_whole")

    _var: Var
    _grad: Any
    _is_parameter: bool  # set only on a parameter, so that making any other tensor needn't store it
    _parts: tuple[Any, Any]  # set only on a complex tensor, which has these two real ones in place of a `_var`
    _whole: Any  # set only on the real part of a complex tensor: a weak reference to that tensor
    _sharing: Sharing | None
    _interceptor: Interceptor | None  # the one that was running when the handle was made


_H = TypeVar("_H", bound=Handle)


def local(handle: _H) -> _H:
    """The handle itself or, if it was made outside the running interceptor, the proxy that stands for it there."""
    maker = handle._interceptor
    if maker is INTERCEPTOR.get():
        return handle
    interceptor = innermost()
    if maker is not None and not interceptor.is_within(maker):
        raise maker.escape_error()
    return interceptor.proxy(handle)  # type: ignore[arg-type, return-value]


def read(handle: Handle) -> Var:
    """The handle's present value, which is computed again if another handle has written to their shared data."""
    if handle._interceptor is not INTERCEPTOR.get():
        handle = local(handle)
    sharing = handle._sharing
    if sharing is not None and sharing.version != sharing.storage.version:
        if sharing.base is None:
            data = follow(plain_apply(), sharing.storage.data, steps_of(sharing.route))
            handle._var = with_data(handle._var, data)
        else:
            handle._var = follow(record, read(sharing.base), steps_of(sharing.path))
        sharing.version = sharing.storage.version
    return handle._var


def read_in_mode(handle: Handle) -> Var:
    """The value as an operation sees it, which under `no_grad` is without its edge."""
    var = read(handle)
    return var if GRAD_ENABLED.get() else stopped(var.data)


def follow(ap: Apply, value: Any, steps: Iterable[Step]) -> Any:
    for step in steps:
        value = ap(step.primitive, value, **step.attrs)
    return value


def share(view: Handle, source: Handle, steps: Iterable[Step], detached: bool = False) -> None:
    """Makes `view` a view of `source`. The source must have come from `local`, and have just been `read`."""
    own = source._sharing
    if own is None:
        own = source._sharing = Sharing(Storage(source._var.data), 0)
    route, path = own.route, own.path
    for step in steps:
        route, path = (route, step), (path, step)
    if detached:
        view._sharing = Sharing(own.storage, own.version, route)
    else:
        view._sharing = Sharing(own.storage, own.version, route, source if own.base is None else own.base, path)


def put(ap: Apply, whole: Any, steps: Sequence[Step], part: Any) -> Any:
    """A copy of `whole` in which `part` replaces the elements that the view with these `steps` covers."""
    covered = filled(ap, True, Type(BOOL, part.shape))
    for primitive, attrs, shape in reversed(steps):
        if primitive is broadcast:
            raise AliasError("a broadcast, a diagonal or a sliding window is read-only; write to a copy of it")
        # A movement's derivative moves elements back to where they came from.
        assert primitive.derivative is not None
        part, covered = (
            primitive.derivative.pull_back(ap, [x], [None], [Type(x.dtype, shape)], [True], attrs)[0]
            for x in (part, covered)
        )
    return ap(where, covered, part, whole)


def write(handle: Handle, new: Var) -> None:
    """Gives the handle, and so its views and its base, a new value of the same type."""
    handle = local(handle)
    old, sharing = read(handle), handle._sharing
    if sharing is not None and sharing.base is not None:
        return write(sharing.base, put(record, read_in_mode(sharing.base), steps_of(sharing.path), new))
    if not GRAD_ENABLED.get():
        new = with_data(old, new.data)
    elif old.edge is not None and type(old.edge[0]) is Leaf:
        raise GradientError(
            "a leaf tensor that requires grad is being used in an in-place operation; "
            "update it under sj.no_grad(), or work on a copy"
        )
    if sharing is not None:
        storage, route = sharing.storage, steps_of(sharing.route)
        storage.data = put(plain_apply(), storage.data, route, new.data) if route else new.data
        storage.version = sharing.version = storage.version + 1
    handle._var = new


def _as_numpy_would_view(handle: Handle) -> np.ndarray | None:
    """An uninitialised array with the strides of a NumPy view that was taken as `handle` was."""
    if handle._sharing is None or handle._sharing.route is None:
        return None
    steps: Any = steps_of(handle._sharing.route)
    if tracer := running_tracer():
        for step in steps:  # whether a slice leaves gaps between rows depends on the size, so that must be fixed
            for span, size in list(zip(step.attrs.get("window", ()), step.shape))[1:]:
                if span != Span(0, size):
                    operator.index(size)
        steps = tracer.current(tuple(steps))
    return follow(evaluate, np.empty(steps[0].shape, BOOL), steps)


def is_contiguous(handle: Handle) -> bool:
    """Whether the same view of a C-ordered ndarray would be C-contiguous."""
    stand_in = _as_numpy_would_view(handle)
    return stand_in is None or stand_in.flags.c_contiguous


def steps_copy(handle: Handle, steps: Iterable[Step]) -> bool:
    """Whether NumPy would have to copy to take these steps from the handle, because a reshape can't be a view."""
    if (stand_in := _as_numpy_would_view(handle)) is None:
        return False
    tracer = running_tracer()
    try:
        for step in tracer.current(tuple(steps)) if tracer else steps:
            is_reshape = step.primitive is reshape
            stand_in = (
                stand_in.reshape(step.attrs["shape"], copy=False) if is_reshape else follow(evaluate, stand_in, [step])
            )
    except ValueError:
        return True
    return False
