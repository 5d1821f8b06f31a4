"""Support for `sj.compile` on a module, or on a module's class."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from stagejit.closure.compile import Compiler
from stagejit.holders import closure_variables


class Forward:
    """The function that a compiled module traces."""

    def __init__(self, module: Any) -> None:
        self.__self__ = self.__wrapped__ = module
        self.__name__ = type(module).__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__self__._scoped_forward(args, kwargs)


class FromCompiled:
    """A descriptor that forwards an attribute to the module's compiled function, unless the module has its own."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, _owner: type | None = None) -> Any:
        if module is None:
            return self
        if (function := module._compiled_function()) is None:
            raise AttributeError(f"{type(module).__name__} has no {self._name}, since it isn't compiled")
        return getattr(function, self._name)


def _names_itself_in_super(cls: type) -> bool:
    """Whether `sj.compile` is decorating the class, and a method refers to it as in `super(Name, self).__init__()`."""
    name = cls.__name__
    for method in vars(cls).values():
        if isinstance(method, FunctionType) and "super" in method.__code__.co_names:
            if name in method.__code__.co_freevars and closure_variables(method).get(name) is not cls:
                return True
            if name in method.__code__.co_names and method.__globals__.get(name) is not cls:
                return True
    return False


def compiled_class(cls: Any, compiler: Compiler) -> Any:
    """Makes a subclass of `cls`, each of whose instances has a compiled function of its own."""
    # If the name were bound to a subclass, that `super` call would recurse. Nothing else refers to the class yet, so it
    # is safe to change it in place.
    if _names_itself_in_super(cls):
        cls._compiler = compiler
        return cls
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls)(cls.__name__, (cls,), {**namespace, "_compiler": compiler, "_uncompiled_class": cls})
