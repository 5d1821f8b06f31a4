"""Writes docs/api.md from the public names' signatures and docstrings."""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import stagejit as sj
from stagejit.closure.compile import CompiledFunction

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "sj": (sj, "guide.md"),
    "sj.func": (sj.func, "func.md"),
    "sj.optim": (sj.optim, "optim.md"),
    "sj.special": (sj.special, "functions.md"),
    "sj.nn": (sj.nn, "nn.md"),
    "sj.random": (sj.random, "nn.md"),
    "sj.interop": (sj.interop, "jax.md"),
    "sj.testing": (sj.testing, "testing.md"),
}
HEADER = """# API reference

These names are public, and all others are private. [Supported functions](functions.md) lists the NumPy and SciPy
calls that work on tensors, and [`stagejit.numpy`](numpy.md) has NumPy's names.
`python docs/generate_api.py` writes this page from the code.
"""


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _default(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, np.generic):
        return _Shown(f"np.{value.__name__}")
    return _Shown("...") if " at 0x" in repr(value) else value


def _call(name: str, value: Any) -> str:
    is_error = isinstance(value, type) and issubclass(value, BaseException)
    if is_error or not callable(value):
        return name
    has_own_init = isinstance(value, type) and value.__init__ is not object.__init__ and value is not sj.nn.Parameter
    parameters = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in inspect.signature(value.__init__ if has_own_init else value).parameters.values()
        if each.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def row(name: str, value: Any) -> str:
    if isinstance(value, np.ufunc):
        return f"| `{name}({', '.join('xy'[: value.nin])})` | SciPy's ufunc of that name. |"
    summary = re.sub(r"\s+", " ", inspect.cleandoc(value.__doc__ or "").split("\n\n")[0])
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{_call(name, value)}`", summary)) + " |"


def _table(title: str, intro: str, members: dict[str, Any]) -> Iterator[str]:
    yield from (f"## {title}", "", intro, "", "| Name | Meaning |", "|---|---|")
    yield from (row(name, value) for name, value in members.items())
    yield ""


def _members(kind: type) -> dict[str, Any]:
    names = sorted(name for name in vars(kind) if not name.startswith("_"))
    return {name: getattr(kind, name) for name in names}


def _listed(title: str, intro: str, kind: type) -> list[str]:
    calls = [f"`{_call(name, value)}`" for name, value in _members(kind).items() if callable(value)]
    return [f"## {title}", "", f"{intro}: {', '.join(calls)}.", ""]


def _torch_table() -> Iterator[str]:
    """`stagejit.torch` imports PyTorch, which may be absent, so its one function is read from the source."""
    module = ast.parse(Path(sj.__file__).with_name("torch.py").read_text("utf-8"))
    yield from [*_table("`stagejit.torch`", "Import it by this name. See [torch.md](torch.md).", {})][:-1]
    for function in [x for x in module.body if isinstance(x, ast.FunctionDef)]:
        call = f"{function.name}({', '.join(x.arg for x in function.args.args)})"
        yield f"| `{call}` | {ast.get_docstring(function).splitlines()[0]} |"
    yield ""


def page() -> str:
    lines = [HEADER]
    for title, (module, guide) in MODULES.items():
        public = {name: getattr(module, name) for name in module.__all__}
        members = {name: value for name, value in public.items() if not isinstance(value, ModuleType)}
        lines += _table(f"`{title}`", f"See [{guide}]({guide}).", members)
    as_in_numpy = {name for name in _members(sj.Tensor) if hasattr(np.ndarray, name)} - {"data", "device"}
    intro = f"As on an ndarray: the operators, {', '.join(f'`{name}`' for name in sorted(as_in_numpy))}."
    lines += _table("`sj.Tensor`", intro, {x: y for x, y in _members(sj.Tensor).items() if x not in as_in_numpy})
    intro = "What `sj.compile` gives. `.hits` counts the calls that replayed a trace."
    lines += _table("A compiled function", intro, _members(CompiledFunction))
    lines += _torch_table()
    for name, kind in (("nn.Module", sj.nn.Module), ("optim.Optimizer", sj.optim.Optimizer)):
        lines += _listed(f"`sj.{name}`", "Its methods behave as PyTorch's", kind)
    lines += _listed("`sj.random.Generator`", "Its methods behave as NumPy's", sj.random.Generator)
    lines += _table("`sj.optim.Objective`", "See [optim.md](optim.md).", _members(sj.optim.Objective))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
