"""Tells the user's code, whose reads are guarded, from libraries, whose insides are taken to be fixed."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

_NEVER = sys.stdlib_module_names - {"__main__"} | {"numpy", "scipy", "stagejit"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else ""


class Ownership:
    """An installed module is the user's if it uses stagejit, or is in the package of one of the `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._packages = {_package(root if callable(root) else type(root)) for root in roots}
        self._known: dict[Any, bool] = {}

    def is_users(self, module: Any) -> bool:
        if module not in self._known:
            self._known[module] = isinstance(module, str) and self._decide(module)
        return self._known[module]

    def _decide(self, module: str) -> bool:
        package, namespace = module.partition(".")[0], getattr(sys.modules.get(module), "__dict__", {})
        if package in _NEVER:
            return False
        if package in self._packages or _INSTALL_FOLDERS.isdisjoint(Path(namespace.get("__file__") or "").parts):
            return True
        imported = [x for x in list(namespace.values()) if type(x) in (ModuleType, type, type(_package))]
        return any(_package(x) == "stagejit" for x in imported)
