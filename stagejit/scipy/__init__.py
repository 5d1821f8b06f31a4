"""SciPy's functions for tensors, under SciPy's names. As in SciPy, a submodule is imported when it is first named."""

from importlib import import_module as _import_module
from pkgutil import iter_modules as _iter_modules
from typing import Any as _Any


def __dir__() -> list[str]:
    return [module.name for module in _iter_modules(__path__) if not module.name.startswith("_")]


def __getattr__(name: str) -> _Any:
    if name == "__all__":
        return __dir__()
    if name not in __dir__():
        raise AttributeError(f"stagejit.scipy has no submodule {name!r}; it has {', '.join(__dir__())}")
    return _import_module(f"{__name__}.{name}")
