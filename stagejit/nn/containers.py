"""Modules that hold other modules in order."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from stagejit.nn.module import Module


class _Ordered(Module):
    def __len__(self) -> int:
        return len(self._submodules())

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._submodules())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._submodules()[operator.index(index)][1]
        members = dict(self._submodules()[index])
        return Sequential(members) if isinstance(self, Sequential) else ModuleList(members.values())

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(self._submodules()[operator.index(index)][0], module)

    def _put(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds modules, not {module!r}")
        self.add_module(name, module)

    def append(self, module: Module) -> Self:
        position = len(self)
        while str(position) in vars(self):  # a slice of a container keeps its members' names, so this one may be taken
            position += 1
        self._put(str(position), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            self.append(module)
        return self


class ModuleList(_Ordered):
    """A list whose modules are registered as submodules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class Sequential(_Ordered):
    """Applies modules in turn. Give them one by one, or as a dict by name."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
