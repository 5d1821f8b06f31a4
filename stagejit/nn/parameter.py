"""`Parameter`, which makes an ordinary `Tensor` with a flag set, so that guards and the tape deal with one class."""

from typing import Any

from stagejit.eager.tensor import Tensor


class _ByMark(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and hasattr(value, "_is_parameter")


class Parameter(Tensor, metaclass=_ByMark):
    """A new leaf that holds a copy of `data`. A module lists the attributes that were made this way."""

    __slots__ = ()

    def __new__(cls, data: Any, requires_grad: bool = True) -> Any:
        tensor = Tensor(data, requires_grad=requires_grad)
        tensor._is_parameter = True
        return tensor
