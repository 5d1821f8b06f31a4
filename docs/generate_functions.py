"""Rewrites the tables at the end of docs/functions.md from the implementations that are registered."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stagejit as sj
from stagejit.eager.tensor import IMPLEMENTATIONS

PAGE = Path(__file__).with_name("functions.md")
MARKER = "<!-- `python docs/generate_functions.py` writes the rest of this page. -->\n"
PREFIXES = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def _is_numpys(ufunc: np.ufunc) -> bool:
    return getattr(np, ufunc.__name__, None) is ufunc


def _name(key: Any) -> str:
    if isinstance(key, tuple):
        return f"{_name(key[0])}.{key[1]}"
    if isinstance(key, np.ufunc):
        return f"{'np' if _is_numpys(key) else 'scipy.special'}.{key.__name__}"
    return f"{key.__module__.replace('numpy', 'np', 1)}.{key.__name__}"


def _parameters(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(PREFIXES.get(each.kind, "") + each.name for each in parameters)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(title: str, functions: dict[str, Callable[..., Any]]) -> Iterator[str]:
    """Functions that take the same parameters share a row."""
    rows = defaultdict(list)
    for name, function in functions.items():
        rows[_parameters(function)].append(name)
    yield from (f"## {title}", "", "| Function | Parameters |", "|---|---|")
    yield from sorted(f"| {_listed(names)} | `{parameters}` |" for parameters, names in rows.items())
    yield ""


def page() -> str:
    ufuncs = [key for key in IMPLEMENTATIONS if isinstance(key, np.ufunc) and key.signature is None]
    others = {_name(key): x for key, x in IMPLEMENTATIONS.items() if not isinstance(key, str) and key not in ufuncs}
    linalg = {name: others.pop(name) for name in list(others) if name.startswith("np.linalg.")}
    special = {f"sj.special.{name}": getattr(sj.special, name) for name in sj.special.__all__}
    composed = {name: x for name, x in special.items() if not isinstance(x, np.ufunc)}
    lines = [
        *("", "## Elementwise ufuncs", "", "| From | Names |", "|---|---|"),
        f"| `np` | {_listed([x.__name__ for x in ufuncs if _is_numpys(x)])} |",
        f"| `scipy.special` | {_listed([x.__name__ for x in ufuncs if not _is_numpys(x)])} |",
        f"| `sj.special` | {_listed([name.split('.')[-1] for name in special if name not in composed])} |",
        "",
        *_table("Array functions", others),
        *_table("Linear algebra", linalg),
        *_table("Other special functions", composed),
    ]
    return PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
