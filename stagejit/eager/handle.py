"""A tensor's state: a mutable handle on an immutable value, and the views that share it.

A write gives the handle a new value. A view notices when it is next read, and is taken again.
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
from stagejit.ir.interpreter import evaluate
from stagejit.ir.layout import Span
from stagejit.ir.primitive import Apply, Attrs, Primitive
from stagejit.ir.types import BOOL, Shape, Type
from stagejit.ops.arithmetic import where
from stagejit.ops.shaping import broadcast, filled, reshape


class Step(NamedTuple):
    """One movement, applied to an array of `shape`."""

    primitive: Primitive
    attrs: Attrs
    shape: Shape


Path = tuple["Path", Step] | None  # linked, so that taking a view of a view copies nothing


def steps_of(path: Path) -> list[Step]:
    steps = []
    while path is not None:
        path, step = path
        steps.append(step)
    return steps[::-1]


@dataclass(slots=True, eq=False)
class Storage:
    """The data that a tensor and all of its views share. It holds no tape, so `detach` frees that."""

    data: Any
    version: int = 0


@dataclass(slots=True)
class Sharing:
    storage: Storage
    version: int  # of the storage, when the handle was last brought up to date
    route: Path = None  # from the storage's data
    base: Handle | None = None  # whose gradient this view shares; None for the owner and for a detached view
    path: Path = None  # from the base


class Handle:
    __slots__ = ("__weakref__", "_grad", "_interceptor", "_is_parameter", "_sharing", "_var")

    _var: Var
    _grad: Any
    _is_parameter: bool  # unset on any other tensor, which spares each operation a store
    _sharing: Sharing | None
    _interceptor: Interceptor | None  # the one that was running when the handle was made
    _tracer: Any


Handle._tracer = Handle._interceptor  # type: ignore[misc]  # the earlier name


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
    """What an operation sees: under `no_grad`, a value without its gradient."""
    var = read(handle)
    return var if GRAD_ENABLED.get() else stopped(var.data)


def follow(ap: Apply, value: Any, steps: Iterable[Step]) -> Any:
    for step in steps:
        value = ap(step.primitive, value, **step.attrs)
    return value


def share(view: Handle, source: Handle, steps: Iterable[Step], detached: bool = False) -> None:
    """Makes `view` a view of `source`, which must be local and just read."""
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
    """`whole`, with `part` in the place that `steps` lead to."""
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
        for step in steps:  # whether such a slice leaves gaps between the rows depends on the size
            for span, size in list(zip(step.attrs.get("window", ()), step.shape))[1:]:
                if span != Span(0, size):
                    operator.index(size)
        steps = tracer.current(tuple(steps))
    return follow(evaluate, np.empty(steps[0].shape, BOOL), steps)


def is_contiguous(handle: Handle) -> bool:
    stand_in = _as_numpy_would_view(handle)
    return stand_in is None or stand_in.flags.c_contiguous


def steps_copy(handle: Handle, steps: Iterable[Step]) -> bool:
    """Whether NumPy would copy, at a reshape, to take these steps from the handle."""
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
