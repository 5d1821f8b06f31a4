"""Which device a value is on, and the tape's node for moving it to another."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stagejit.devices import HOST, device_of, library_for, library_of, moved, names_device
from stagejit.eager.constants import noted_copy
from stagejit.eager.interception import in_compiled_function, innermost, is_intercepted, is_tracing
from stagejit.eager.tape import Edge, TapeNode, Terms, Var, new_var, owned, plain_apply, record, stopped
from stagejit.errors import TracingError
from stagejit.ir.primitive import Apply
from stagejit.ir.types import supported
from stagejit.ops.shaping import filled
from stagejit.ops.tangent_masks import Tangent
from stagejit.stages.taylor import Series


class _Transfer(TapeNode):
    __slots__ = ("destination", "source")

    def __init__(self, edge: Edge, source: str, destination: str) -> None:
        super().__init__([edge])
        self.source, self.destination = source, destination

    def backward(self, ap: Apply, terms: Terms, needed: tuple[bool, ...], taps: tuple[int, ...]) -> Sequence[Any]:
        (cotangent,) = terms[0]
        return [_sent(ap, cotangent, self.source)]

    def has_forward_rule(self, is_differentiated: bool) -> bool:
        return True

    def forward(
        self, ap: Apply, series: Sequence[Series | None], wanted: Mapping[int, bool], order: int
    ) -> Iterable[tuple[int, Series | None]]:
        return [(0, [x and Tangent(_sent(ap, x.value, self.destination)) for x in series[0] or ()])]


def _sent(ap: Apply, value: Any, device: str) -> Any:
    """A cotangent or a tangent on another device, in the form that `ap` takes."""
    return on_device(owned(value), device) if ap is record else on_device(stopped(value), device).data


def device_name(var: Var) -> str:
    return innermost().device_of(var)


def on_device(var: Var, device: str) -> Var:
    """A copy of `var` on the device, through which the gradient flows back, or `var` itself if it is there."""
    library_for(device)
    source = device_name(var)
    if names_device(device, source):
        return var
    data = innermost().moved(var, device)
    return new_var((noted_copy(var.data, data), var.edge and (_Transfer(var.edge, source, device), 0)))


def constant_like(number: float, var: Var) -> Var:
    """An array of one number, with the shape, the dtype and the device of `var`."""
    if type(data := var[0]) is np.ndarray and not data.ndim and not is_intercepted():  # the usual first cotangent
        return new_var((np.array(number, data.dtype), None))
    return placed_like(new_var((filled(plain_apply(), number, var), None)), var)


def placed_like(var: Var, other: Var) -> Var:
    """`var` on the device of `other`, and with its sharding.

    A gradient can end up on another device than its tensor: it may have been computed from constants alone, on the
    host, or on the device that a host tensor was sent to.
    """
    if type(var[0]) is type(other[0]) is np.ndarray or in_compiled_function():
        return var
    if is_intercepted():
        return on_device(var, device_name(other))
    data, edge = on_device(var, device_of(other[0]))
    lay_out = getattr(library_of(data), "laid_out_like", None)  # only a library with sharded arrays has this
    return new_var((noted_copy(data, lay_out(data, other[0])) if lay_out else data, edge))


def adopted(array: Any) -> Any:
    """A private copy of a device's array.

    A trace keeps the array as a constant of its graph, which is right only if the array is immutable.
    """
    library = library_of(array)
    assert library is not None
    supported(array.dtype)
    copy = library.copy(array)
    if not is_tracing():
        return copy
    if copy is not array:
        raise TracingError(
            "a write to this captured device array would go unseen; pass it as an argument, or capture sj.tensor(array)"
        )
    return moved(array, HOST)
