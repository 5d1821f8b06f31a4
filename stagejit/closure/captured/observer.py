"""Searches each of the user's functions as it starts to run in a trace, and notes the calls that are hazards."""

import gc
import io
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from operator import methodcaller
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from stagejit.closure.captured import hazards
from stagejit.closure.captured.bytecode import Chain, Use, reads_of
from stagejit.closure.captured.facts import Link
from stagejit.closure.captured.hazards import Hazard, UnguardableError
from stagejit.closure.captured.holders import ABSENT, is_a, own_dict
from stagejit.closure.captured.libraries import Author, author_of_function, author_of_module, package_of
from stagejit.closure.captured.search import Search
from stagejit.errors import user_line

# Nothing that runs beneath these reaches the result: a module is imported once, and a message only goes out.
_ASIDE = {"logging", "warnings", "_py_warnings", "loguru", "structlog", "pdb"}
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")


class StopTracing(BaseException):
    """Leaves the user's code before it does what can't be undone. Their `except Exception` lets it through."""


def _author(frame: FrameType) -> Author:
    return author_of_module(frame.f_globals.get("__name__"))


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_aside(frame: FrameType) -> bool:
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if code.co_name in ("write", "flush") and code.co_argcount:  # a notebook's output stream is written in Python
        stream = frame.f_locals.get(code.co_varnames[0])
        return stream is sys.stdout or stream is sys.stderr or is_a(stream, io.IOBase)
    return module in _IMPORTERS or package_of(module) in _ASIDE or code.co_name == "__del__"


@cache
def _environment_variable(name: str) -> Callable[[Any], Any]:
    """One function for each name, so that the search can tell a fact that it already has."""
    return methodcaller("get", name)


def _subject(names: tuple[str, ...], frame: FrameType) -> Any:
    """What `variable.a.b` is in `frame`, or `object`, which stands for anything, where only running it would tell."""
    subject = frame.f_locals.get(names[0], frame.f_globals.get(names[0], ABSENT)) if names else ABSENT
    for name in names[1:]:
        subject = (own_dict(subject) or {}).get(name, ABSENT)
    return object if subject is ABSENT else subject


def _has_cells_of(function: FunctionType, frame: FrameType) -> bool:
    variables = frame.f_locals
    with suppress(ValueError):  # an empty cell
        cells = zip(frame.f_code.co_freevars, function.__closure__ or ())
        return all(cell.cell_contents is variables.get(name) for name, cell in cells)
    return True


class Observer:
    """A `Listener` for one trace."""

    def __init__(self) -> None:
        self.search = Search(self._note_function)
        self.base: FrameType | None = None  # the frame that calls the traced function
        self.hazard: str | None = None  # the first, with its line
        self.refusal: str | None = None  # why the search could not go on
        self.stored_attributes: set[str] = set()
        self.lines: dict[str, str] = {}  # where each name first appears
        self.first_line = user_line()  # until one of the user's functions runs
        self.asks_for_types = False
        self._ran: dict[int, CodeType] = {}  # by identity, since equal code may belong to another module
        self._made_in_trace: set[int] = set()  # the code of the functions that are defined inside those that ran
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)  # that the search met, by code
        self._imports: set[str] = set()  # that aren't loaded yet

    def start(self, fn: Any, roots: Iterable[tuple[Any, str]]) -> None:
        """Searches what is sure to run, which often tells in advance how the arguments must be traced."""
        try:
            for value, path in roots:
                self.search.hold(value, path)
            self.search.settle()
            function = fn.__func__ if type(fn) is MethodType else fn
            if type(function) is FunctionType and author_of_function(function) is Author.USER:
                self._read_code(function.__code__, function.__globals__, function.__builtins__)
                self.search.settle()
        except UnguardableError as error:
            self.refusal = self.located(str(error))

    def located(self, problem: str) -> str:
        """Adds the line that names the value which `problem` is about."""
        paths = re.findall(r"(?:generator|iterator|file|such as|through|reach) ([A-Za-z_][\w.]*)", problem)
        names = [name for path in paths for name in reversed(path.split("."))]
        return f"{next((self.lines[name] for name in names if name in self.lines), self.first_line)}: {problem}"

    # Events

    def entered(self, frame: FrameType) -> None:
        if self.refusal:
            return
        try:
            if _author(frame) is Author.USER:
                self._entered_users(frame)
            else:
                self._entered_library(frame)
            self.search.settle()
        except UnguardableError as error:
            self._stop(self.located(str(error)), frame)

    def calls(self, frame: FrameType, builtin: BuiltinFunctionType) -> None:
        if self.refusal:
            return
        if hazard := hazards.of_builtin(builtin, frame):
            self._note_hazard(hazard, frame)
        elif builtin.__name__.startswith(("read", "getvalue")) and self._is_captured_file(builtin.__self__):
            self._note_hazard(hazards.STREAM, frame)

    def _is_captured_file(self, file: Any) -> bool:
        return is_a(file, io.IOBase) and self.search.has_seen(file)

    def _stop(self, reason: str, frame: FrameType) -> None:
        self.refusal = reason
        if frame.f_code.co_name != "__exit__":  # which must be left to clean up
            raise StopTracing

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self.base:
            yield frame
            frame = frame.f_back

    def _user_behind(self, frame: FrameType, through_libraries: bool) -> FrameType | None:
        """The user's frame on whose behalf `frame` runs, if what it finds can reach the result."""
        passed = (Author.STANDARD_LIBRARY, *[Author.PURE_LIBRARY] * through_libraries)
        user = next((each for each in self._callers(frame) if _author(each) not in passed), None)
        if user is None or _author(user) is not Author.USER or any(map(_is_aside, self._callers(frame))):
            return None
        return user

    def _note_hazard(self, hazard: Hazard, frame: FrameType) -> None:
        user = self._user_behind(frame, hazard.counts_in_libraries)
        if user is None:
            return
        if hazard is hazards.ENTROPY:
            caller = next(each for each in self._callers(frame) if _author(each) is not Author.STANDARD_LIBRARY)
            if hazards.seeds_legacy_generator(caller):
                return
        outermost = [each for each in self._callers(user) if _author(each) is Author.USER][-1]
        route = "" if outermost.f_code.co_filename == user.f_code.co_filename else f", called from {_line(outermost)}"
        reason = f"{_line(user)}{route}: {hazard}"
        if hazard.consumes:
            self._stop(reason, frame)
        self.hazard = self.hazard or reason

    # Libraries' functions

    def _entered_library(self, frame: FrameType) -> None:
        module, name = frame.f_globals["__name__"], frame.f_code.co_qualname
        if module in _IMPORTERS:
            self.find_imports()
        elif module == "os" and name.startswith("_Environ.") and self._user_behind(frame, False):
            self._guard_environment(name, frame)
        elif (module, name) == ("importlib", "import_module") and self._user_behind(frame, False):
            self._import(frame.f_locals["name"], frame.f_locals["package"])
        elif hazard := hazards.of_library_function(frame):
            self._note_hazard(hazard, frame)

    def _guard_environment(self, method: str, frame: FrameType) -> None:
        if method in ("_Environ.__iter__", "_Environ.__len__"):
            self.search.guard_content(os.environ, list, "the set of environment variables")
        elif method == "_Environ.__getitem__" and type(key := frame.f_locals["key"]) is str:
            self.search.take(os.environ, Link.RESULT, _environment_variable(key), f"os.environ[{key!r}]")

    def _import(self, name: str, package: str | None) -> None:
        with suppress(ImportError, AttributeError):  # the import itself will complain
            module = resolve_name(name, package)
            if author_of_module(module) is Author.USER or module == "sys":
                self._imports.add(module)
        self.find_imports()

    def find_imports(self) -> None:
        """A module that the trace is the first to import is searched as soon as it has been loaded."""
        for name in [name for name in self._imports if name in sys.modules]:
            if not getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):
                self._imports.remove(name)
                self.search.take(sys.modules, Link.ITEM, name, name)

    # The user's functions

    def _note_function(self, function: FunctionType) -> None:
        known = self._functions[id(function.__code__)]
        if function not in known:
            known.append(function)
            if id(function.__code__) in self._ran:
                self._read_function(function)

    def _entered_users(self, frame: FrameType) -> None:
        code = frame.f_code
        is_new, reads = id(code) not in self._ran, reads_of(code)
        is_older_closure = bool(code.co_freevars) and id(code) not in self._made_in_trace
        depends_on_frame = is_older_closure or reads.reflected or not {"sys", "__import__"}.isdisjoint(reads.lines)
        if not (is_new or depends_on_frame) or any(map(_is_aside, self._callers(frame))):
            return
        if is_new:
            self._read_code(code, frame.f_globals, frame.f_builtins)
        if is_older_closure:
            self._find_cells(frame)
        for names in reads.reflected:
            self.search.reflect(_subject(names, frame))
        if "__import__" in reads.lines or reads.lines.keys() >= {"sys", "modules"}:
            self._import_any_named(frame)

    def _import_any_named(self, frame: FrameType) -> None:
        """The code takes a module by a name, which may be any text that it has."""
        self.search.settle()
        texts = [frame.f_globals.get("__name__"), *frame.f_code.co_consts, *frame.f_locals.values()]
        for text in [*texts, *(fact.value for fact in self.search.facts)]:
            if type(text) is str and text in sys.modules:
                self._import(text, None)

    def _find_cells(self, frame: FrameType) -> None:
        """A frame shows what its closure's cells hold, but only the function has the cells themselves."""
        code = frame.f_code
        self.search.settle()
        if code.co_freevars == ("__class__",) or any(_has_cells_of(x, frame) for x in self._functions[id(code)]):
            return
        found = [x for x in gc.get_referrers(code) if is_a(x, FunctionType) and _has_cells_of(x, frame)]
        if not found:
            raise UnguardableError(f"the closure of {code.co_qualname} can't be found; call it by a global's name")
        for function in found:
            self._note_function(function)

    def _read_code(self, code: CodeType, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        search, reads = self.search, reads_of(code)
        if not self._ran:
            self.first_line = f"{code.co_filename}:{code.co_firstlineno}"
        self._ran[id(code)] = code
        self._made_in_trace.update(id(x) for x in code.co_consts if isinstance(x, CodeType))
        self.lines = {name: f"{code.co_filename}:{line}" for name, line in reads.lines.items()} | self.lines
        self.stored_attributes |= reads.stored_attributes
        self.asks_for_types |= any(chain.name == "type" for chain in reads.chains)
        search.originals.items(namespace)
        for function in list(self._functions[id(code)]):
            self._read_function(function)
        self._follow_globals(code, namespace, builtins)
        for name, use in sorted(reads.attributes):
            search.mention(name, use)
        for name in sorted(reads.optional_attributes):
            search.mention_optional(name)
        names = {*reads.lines, *(name for name, _ in reads.attributes)}
        for name in reads.imports:
            self._import(name, namespace.get("__package__"))
        if hazard := hazards.of_names(names):
            self.hazard = self.hazard or f"{code.co_filename}:{code.co_firstlineno}: {hazard}"

    def _follow_globals(self, code: CodeType, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        chains = [chain for chain in reads_of(code).chains if chain.is_global]
        if code.co_name == "<module>":  # from `eval`, whose other names are local
            chains = [chain for chain in chains if chain.name in namespace]
        if reads_of(code).reads_any_global:
            self.search.guard_names(namespace, "the set of globals")
            names = [name for name in self.search.originals.items(namespace) if not name.startswith("__")]
            chains += [Chain(name, True, (), Use.READ) for name in names]
        for chain in chains:
            self.search.follow_global(namespace, builtins, chain)

    def _read_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.search.mention_methods(code)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.search.take(function, Link.ATTRIBUTE, name, f"{function.__name__}.{name}")
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        for cell in cells.values():
            self.search.originals.slots(cell)
        for chain in reads_of(code).chains:
            if not chain.is_global:
                self.search.follow_cell(cells[chain.name], chain)
        self._follow_globals(code, function.__globals__, function.__builtins__)
