"""Rewrites the tables at the end of docs/scipy.md from each submodule's `__all__`, signatures and docstrings."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
from generate_api import row

import stagejit as sj

PAGE = Path(__file__).with_name("scipy.md")
MARKER = "<!-- `python docs/generate_scipy.py` writes the rest of this page. -->\n"


def _sections(module: ModuleType) -> Iterator[str]:
    members = {name: getattr(module, name) for name in sorted(module.__all__)}
    if module is sj.scipy.sparse:  # its names and their descriptions are SciPy's, and vary with the release
        return
    submodules = [members.pop(name) for name, x in list(members.items()) if inspect.ismodule(x)]
    ufuncs = [name for name in list(members) if isinstance(members[name], np.ufunc) and members.pop(name)]
    if ufuncs or members:
        yield from ("", f"## `{module.__name__}`")
    if ufuncs:
        yield from ("", f"SciPy's own ufuncs: {', '.join(f'`{name}`' for name in ufuncs)}.")
    if members:
        yield from ("", "| Name | Meaning |", "|---|---|")
        yield from (row(name, value) for name, value in members.items())
    for submodule in submodules:
        yield from _sections(submodule)


def page() -> str:
    return PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER + "\n".join(_sections(sj.scipy)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
