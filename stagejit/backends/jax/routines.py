"""The library routines, by name. Each takes `require` and then its primitive's operands and attributes."""

from collections.abc import Callable
from typing import Any

ROUTINES: dict[str, Callable[..., Any]] = {}
