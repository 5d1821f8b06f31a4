"""`sj.Function`: an operation whose forward and backward the user writes."""

from __future__ import annotations

from typing import Any, ClassVar, TypeVar

from stagejit.eager.function_call import FunctionCall
from stagejit.eager.function_node import Context
from stagejit.eager.interception import innermost

__all__ = ["Context", "Function", "traceable"]

_Class = TypeVar("_Class", bound="type[Function]")


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *cotangents)`, and call `.apply(*args)`.

    `forward` runs under `no_grad`. `backward` returns a gradient or None for each argument; written in
    tensor operations, it can be differentiated again. In compiled code both run as Python, on every call,
    unless the class is marked `@sj.traceable`.
    """

    _traceable: ClassVar[bool] = False

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        raise NotImplementedError("a Function must define a static forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise NotImplementedError("a Function must define a static backward(ctx, ...) to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        _check_methods(cls)
        return innermost().apply_function(FunctionCall(cls, args))


def traceable(function: _Class) -> _Class:
    """Marks a `Function` whose forward and backward use only tensor operations, so that both are compiled.

    Its own backward still defines the gradient. A subclass must be marked again.
    """
    if not (isinstance(function, type) and issubclass(function, Function)):
        raise TypeError(f"traceable decorates a subclass of sj.Function, not {function!r}")
    _check_methods(function)
    if function.backward is Function.backward:
        raise TypeError(f"{function.__name__} must define a static backward(ctx, ...) to be traceable")
    function._traceable = True
    return function


def _check_methods(function: type[Function]) -> None:
    for name in ("forward", "backward"):
        # This runs on every call, where `inspect.getattr_static` would be several times slower.
        for base in function.__mro__:
            if name in (attributes := base.__dict__):
                break
        if not isinstance(attributes[name], staticmethod):
            raise TypeError(f"{function.__name__}.{name} must be a static method")
