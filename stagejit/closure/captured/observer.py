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
from itertools import takewhile
from operator import methodcaller
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from stagejit.closure.captured import contents, hazards, settings
from stagejit.closure.captured.bytecode import REFLECTING_CALLS, Chain, Lookup, Use, reads_of, step_at
from stagejit.closure.captured.facts import Link
from stagejit.closure.captured.frames import (
    IMPORTERS,
    author_of_frame,
    has_cells_of,
    is_accessor,
    is_side_task,
    line_of,
    value_of,
)
from stagejit.closure.captured.hazards import Hazard, UnguardableError
from stagejit.closure.captured.libraries import Author, author_of_function, author_of_module, forget_authors
from stagejit.closure.captured.messages import is_only_raised, is_only_shown
from stagejit.closure.captured.search import Policy, Search
from stagejit.closure.captured.stateful import Stateful
from stagejit.errors import user_line
from stagejit.holders import closure_cells, is_a

_HARMLESS_OWNERS = {dict, list, set, str, tuple}  # of most of the methods that are called
_NOT_INSTANCES = (type, ModuleType, FunctionType, Stateful)


class StopTracing(BaseException):
    """Aborts the user's code before it does something irreversible. An `except Exception` there doesn't catch it."""


@cache
def _environment_variable(name: str) -> Callable[[Any], Any]:
    """The getter of one variable. It is cached because it is the key by which a known fact is recognised."""
    return methodcaller("get", name)


def _builtins_of(function: Any) -> dict[str, Any]:
    """mypy forgets that a function has this attribute whenever it reads its own cache."""
    return function.__builtins__


def _reads_a_whole_namespace(frame: FrameType) -> bool:
    """Whether the function that is starting compares a `SimpleNamespace`, or makes text of one to use as data."""
    code, reads = frame.f_code, reads_of(frame.f_code)
    fields = [offset for offset, names in reads.formatted.items() if is_a(value_of(names, frame), SimpleNamespace)]
    is_compared = any(is_a(value_of(names, frame), SimpleNamespace) for names in reads.compared)
    return is_compared or not all(is_only_shown(code, offset) or is_only_raised(code, offset) for offset in fields)


class Observer:
    """A `Listener` for one trace."""

    def __init__(self, policy: Policy | None = None) -> None:
        search = Search(self._note_function, policy or Policy())
        self.findings, self._attributes, self._chains = search.findings, search.attributes, search.chains
        self.base: FrameType | None = None  # the frame that calls the traced function
        self.hazard: str | None = None  # the first hazard that was found, with its line
        self.library_read_file = False  # whether that hazard is a library reading a file, maybe only to start up
        self.refusal: str | None = None  # why the search could not go on
        self.stored_attributes: set[str] = set()
        self.lines: dict[str, str] = {}  # where each name first appears
        self.first_line = user_line()  # until one of the user's functions runs
        self.asks_for_types = False
        self._searched: dict[int, CodeType] = {}  # by identity, since equal code may belong to another module
        self._started: set[int] = set()  # unlike `_searched`, without the code that was only searched in advance
        self._made_in_trace: set[int] = set()  # the code of the functions that are defined inside those that ran
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)  # visited, by their code's `id`
        self._read_in_libraries: dict[int, CodeType] = {}
        self._hazards_called: set[BuiltinFunctionType] = set()
        self._harmless: dict[int, BuiltinFunctionType] = {}  # remembered, since a loop may call them very often
        self._closures: set[tuple[int, ...]] = set()  # for each searched closure, the `id`s of its code and variables
        self._identifies_containers = False
        self._imports: set[str] = set()  # the names of modules that aren't loaded yet

    def start(self, fn: Any, roots: Iterable[tuple[Any, str]]) -> None:
        """Searches what is sure to run, which often tells in advance how the arguments must be traced."""
        forget_authors()
        try:
            for value, path in roots:
                self.findings.guard_inside(value, path)
            self.findings.settle()
            function = fn.__func__ if type(fn) is MethodType else fn
            if type(function) is FunctionType and author_of_function(function) is Author.USER:
                self._read_code(function.__code__, function.__globals__, _builtins_of(function))
                self.findings.settle()
        except UnguardableError as error:
            self.refusal = self.located(str(error))

    def finish(self) -> None:
        """Adds the guards that depend on all the code that ran, and on all that it reached."""
        self.findings.settle()
        for fact in self.findings.handed_on:
            hazard = hazards.of_builtin(fact.value)
            if hazard and fact.value not in self._hazards_called:  # as in `defaultdict(time.time)`
                self.hazard = self.hazard or self.located(f"{hazard.problem} through {fact.path}; {hazard.fix}")
        if not self.sets_seed():  # code that sets a seed reads the old state only in order to restore it
            for generator in self.findings.inspected_generators:
                self.findings.guard_content(generator, contents.generator_content, "a global random generator")
        if self._identifies_containers:
            self.findings.guard_identities()
        if not self.lines.keys().isdisjoint(("isinstance", "type", "__class__")):
            self.findings.guard_classes()

    def sets_seed(self) -> bool:
        return not self.lines.keys().isdisjoint(("seed", "manual_seed"))

    def located(self, problem: str) -> str:
        """Adds the line that names the value which `problem` is about."""
        paths = re.findall(r"(?:generator|iterator|file|such as|through|reach) ([A-Za-z_][\w.]*)", problem)
        names = [name for path in paths for name in reversed(path.split("."))]
        return f"{next((self.lines[name] for name in names if name in self.lines), self.first_line)}: {problem}"

    # Events

    def entered(self, frame: FrameType) -> None:
        self._handle(self._entered_users if author_of_frame(frame) is Author.USER else self._entered_library, frame)

    def calls(self, frame: FrameType, builtin: BuiltinFunctionType) -> None:
        if id(builtin) not in self._harmless:
            self._handle(self._calls, frame, builtin)

    def reads_all_attributes(self, value: Any) -> None:
        # This only queues the work. Doing it here would report the search's own calls as if they were the user's.
        self._attributes.reflect(value)

    def _handle(self, handler: Callable[..., None], frame: FrameType, *details: Any) -> None:
        if self.refusal:
            return
        try:
            handler(frame, *details)
            self.findings.settle()
        except UnguardableError as error:
            self._stop(self.located(str(error)), frame)

    def _calls(self, frame: FrameType, builtin: BuiltinFunctionType) -> None:
        name, owner = builtin.__name__, builtin.__self__
        if name in REFLECTING_CALLS and builtin.__module__ == "builtins":
            self._look_up(frame)
        elif name == "_getframe":
            self._follow_globals_in_text(frame)
        elif settings.is_getter(builtin):
            if self._user_behind(frame, False):
                self.findings.guard_setting(builtin)
        elif type(owner) in _HARMLESS_OWNERS:
            return
        elif hazard := hazards.of_builtin(builtin, frame):
            self._hazards_called.add(builtin)
            if hazard is not hazards.CLOCK or not is_only_shown(frame.f_code, frame.f_lasti):
                self._note_hazard(hazard, frame)
        elif name.startswith(("read", "getvalue")) and self._is_captured_file(owner):
            self._note_hazard(hazards.STREAM, frame)
        elif (
            id(owner) in self.findings.hidden
            and author_of_frame(frame) is Author.USER
            and hazards.may_reveal_state(builtin)
        ):
            self._note_hazard(hazards.HIDDEN, frame)
        elif is_a(owner, ModuleType) and not hazards.of_builtin(builtin):  # `open` is harmless only at some calls
            self._harmless[id(builtin)] = builtin

    def _look_up(self, frame: FrameType) -> None:
        """Handles a call of `getattr` or a similar built-in. The frame's variables now show the object and the name."""
        lookup = reads_of(frame.f_code).lookups.get(step_at(frame.f_code, frame.f_lasti), Lookup((), ()))
        subject = value_of(lookup.subject, frame)
        concerns_user = author_of_frame(frame) is Author.USER or self._attributes.has_visited_like(subject)
        if not (concerns_user and self._reaches_result(frame)):
            return
        name = lookup.name if isinstance(lookup.name, str) else value_of(lookup.name, frame)
        if type(name) is not str or name == "__dict__":
            self._attributes.reflect(subject)
        elif subject is object:
            self._attributes.mention_optional(name)
        else:
            self._attributes.look_up(subject, name)

    def _follow_globals_in_text(self, frame: FrameType) -> None:
        """Code that looks up the stack may evaluate a caller's text in its globals, as `DataFrame.query` does."""
        if "f_globals" in frame.f_code.co_names and self._reaches_result(frame):
            for user in [each for each in self._callers(frame.f_back) if author_of_frame(each) is Author.USER]:
                texts = [x for x in (*user.f_code.co_consts, *user.f_locals.values()) if type(x) is str]
                for name in sorted(user.f_globals.keys() & re.findall(r"\w+", " ".join(texts))):
                    self._chains.follow_global(user.f_globals, user.f_builtins, Chain(name, True, (), Use.READ))

    def _is_captured_file(self, file: Any) -> bool:
        return is_a(file, io.IOBase) and self.findings.has_seen(file)

    def _stop(self, reason: str, frame: FrameType) -> None:
        self.refusal = reason
        if frame.f_code.co_name != "__exit__":  # a context manager must be allowed to finish its clean-up
            raise StopTracing

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self.base:
            yield frame
            frame = frame.f_back

    def _user_behind(self, frame: FrameType, through_libraries: bool) -> FrameType | None:
        """The user's frame on whose behalf `frame` runs, if what it finds can reach the result."""
        passed = (Author.STANDARD_LIBRARY, *[Author.PURE_LIBRARY] * through_libraries)
        user = next((each for each in self._callers(frame) if author_of_frame(each) not in passed), None)
        if user is None or author_of_frame(user) is not Author.USER or any(map(is_side_task, self._callers(frame))):
            return None
        return user

    def _reaches_result(self, frame: FrameType) -> bool:
        """Whether the frame can affect the result. It can't if it runs for a message, an import or a plot."""
        frames = list(self._callers(frame))
        inside_library = list(takewhile(lambda each: author_of_frame(each) is not Author.USER, frames))
        if inside_library and author_of_frame(inside_library[-1]) is Author.REPORTER:
            return is_accessor(inside_library[-1])
        return not any(map(is_side_task, frames))

    def _note_hazard(self, hazard: Hazard, frame: FrameType) -> None:
        user = self._user_behind(frame, hazard.counts_in_libraries)
        if user is None:
            return
        if hazard is hazards.ENTROPY:
            caller = next(each for each in self._callers(frame) if author_of_frame(each) is not Author.STANDARD_LIBRARY)
            if hazards.overwrites_entropy(caller):
                return
        outermost = [each for each in self._callers(user) if author_of_frame(each) is Author.USER][-1]
        route = "" if outermost.f_code.co_filename == user.f_code.co_filename else f", called from {line_of(outermost)}"
        reason = f"{line_of(user)}{route}: {hazard}"
        if hazard.consumes:
            self._stop(reason, frame)
        if self.hazard is None:
            authors = map(author_of_frame, takewhile(lambda each: each is not user, self._callers(frame)))
            self.library_read_file = hazard is hazards.FILE and Author.PURE_LIBRARY in authors
            self.hazard = reason

    # Libraries' functions

    def _entered_library(self, frame: FrameType) -> None:
        module, name = frame.f_globals["__name__"], frame.f_code.co_qualname
        if module in IMPORTERS:
            forget_authors()
            self.find_imports()
        elif module == "os" and name.startswith("_Environ.") and self._user_behind(frame, False):
            self._guard_environment(name, frame)
        elif (module, name) == ("importlib", "import_module") and self._user_behind(frame, False):
            self._import(frame.f_locals["name"], frame.f_locals["package"])
        elif hazard := hazards.of_library_function(frame):
            self._note_hazard(hazard, frame)
        elif getter := settings.getter_behind(frame):
            if author_of_frame(frame.f_back or frame) is Author.USER and self._reaches_result(frame):
                self.findings.guard_setting(getter)
        elif id(frame.f_code) not in self._read_in_libraries:
            self._read_library_code(frame)

    def _read_library_code(self, frame: FrameType) -> None:
        """A library's own state isn't searched, but what it takes from a user's object is."""
        variables = frame.f_locals.values()
        given = [x for x in variables if self._attributes.has_visited_like(x) and not is_a(x, _NOT_INSTANCES)]
        # `copy` only moves attributes into an object of the same class, where they are guarded once they are mentioned.
        if not given or frame.f_globals["__name__"] == "copy" or not self._reaches_result(frame):
            return
        reads = reads_of(frame.f_code)
        if not reads.reflected:
            self._read_in_libraries[id(frame.f_code)] = frame.f_code
        for name, use in sorted(reads.attributes):
            self._attributes.mention(name, use)
        for subject in [value_of(names, frame) for names in reads.reflected]:
            for each in given:
                if subject is each or subject is object:
                    self._attributes.reflect(each)

    def _guard_environment(self, method: str, frame: FrameType) -> None:
        if method in ("_Environ.__iter__", "_Environ.__len__"):
            self.findings.guard_content(os.environ, list, "the set of environment variables")
        elif method == "_Environ.__getitem__" and type(frame.f_locals["key"]) in (str, bytes):
            key = os.fsdecode(frame.f_locals["key"])
            self.findings.guard_value(os.environ, Link.RESULT, _environment_variable(key), f"os.environ[{key!r}]")

    def _import(self, name: str, package: str | None) -> None:
        with suppress(ImportError, AttributeError):  # the import itself will complain
            module = resolve_name(name, package)
            if author_of_module(module) is not Author.STAGEJIT:
                self._imports.add(module)
        self.find_imports()

    def find_imports(self) -> None:
        """A module that the trace is the first to import is searched as soon as it has been loaded."""
        for name in [name for name in self._imports if name in sys.modules]:
            if not getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):
                self._imports.remove(name)
                self.findings.guard_value(sys.modules, Link.ITEM, name, name)

    # The user's functions

    def _note_function(self, function: FunctionType) -> None:
        known = self._functions[id(function.__code__)]
        if function not in known:
            known.append(function)
            if id(function.__code__) in self._searched:
                self._read_function(function)

    def _entered_users(self, frame: FrameType) -> None:
        code = frame.f_code
        is_new, reads = id(code) not in self._searched, reads_of(code)
        needs_cells = self._is_unsearched_closure(frame)
        is_first_start = id(code) not in self._started
        depends_on_frame = needs_cells or reads.reflected or not {"sys", "__import__"}.isdisjoint(reads.lines)
        if not (is_first_start or depends_on_frame) or any(map(is_side_task, self._callers(frame))):
            return
        self._started.add(id(code))
        if is_new:
            self._read_code(code, frame.f_globals, frame.f_builtins)
        if needs_cells:
            self._find_cells(frame)
        for names in reads.reflected:
            self._attributes.reflect(value_of(names, frame))
        if _reads_a_whole_namespace(frame):
            self._attributes.reflect(SimpleNamespace)  # whose `==` and `repr` read all its attributes, in C
        if any(is_a(value_of(names, frame), (list, dict, set, np.ndarray)) for names in reads.identified):
            self._identifies_containers = True
        if "__import__" in reads.lines or reads.lines.keys() >= {"sys", "modules"}:
            self._import_any_named(frame)

    def _is_unsearched_closure(self, frame: FrameType) -> bool:
        """Whether the frame's closure cells still need searching. Those that the trace made were, with their maker."""
        code = frame.f_code
        if not code.co_freevars or id(code) in self._made_in_trace:
            return False
        return (id(code), *map(id, map(frame.f_locals.get, code.co_freevars))) not in self._closures

    def _import_any_named(self, frame: FrameType) -> None:
        """The code looks a module up by a computed name, so treat every string that it can reach as a possible name."""
        self.findings.settle()
        texts = [frame.f_globals.get("__name__"), *frame.f_code.co_consts, *frame.f_locals.values()]
        for text in [*texts, *(fact.value for fact in self.findings.facts)]:
            if type(text) is str and text in sys.modules:
                self._import(text, None)
        for text in frame.f_code.co_consts:
            if type(text) is str and text.isidentifier() and text not in sys.modules:
                self.findings.guard_value(sys.modules, Link.ITEM, text, f"sys.modules[{text!r}]")

    def _find_cells(self, frame: FrameType) -> None:
        """Finds the function that is running in `frame`. Guards need its cells, and a frame has only their values."""
        code = frame.f_code
        self.findings.settle()
        if code.co_freevars == ("__class__",) or any(has_cells_of(x, frame) for x in self._functions[id(code)]):
            return
        found = [x for x in gc.get_referrers(code) if is_a(x, FunctionType) and has_cells_of(x, frame)]
        if not found:
            raise UnguardableError(f"the closure of {code.co_qualname} can't be found; call it by a global's name")
        for function in found:
            self._note_function(function)

    def _read_code(self, code: CodeType, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        reads = reads_of(code)
        if not self._searched:
            self.first_line = f"{code.co_filename}:{code.co_firstlineno}"
        self._searched[id(code)] = code
        self._made_in_trace.update(id(x) for x in code.co_consts if isinstance(x, CodeType))
        self.lines = {name: f"{code.co_filename}:{line}" for name, line in reads.lines.items()} | self.lines
        self.stored_attributes |= reads.stored_attributes
        self.asks_for_types |= any(chain.name == "type" for chain in reads.chains)
        self.findings.originals.items(namespace)
        for function in list(self._functions[id(code)]):
            self._read_function(function)
        self._follow_globals(code, namespace, builtins)
        for name, use in sorted(reads.attributes):
            self._attributes.mention(name, use)
        for name in sorted(reads.optional_attributes):
            self._attributes.mention_optional(name)
        names = {*reads.lines, *(name for name, _ in reads.attributes)}
        for name in reads.imports:
            self._import(name, namespace.get("__package__"))
        if hazard := hazards.of_names(names):
            self.hazard = self.hazard or f"{code.co_filename}:{code.co_firstlineno}: {hazard}"

    def _follow_globals(self, code: CodeType, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        if "_tuple_new" in namespace and code.co_name in ("__new__", "<lambda>"):
            return  # a named tuple's constructor, whose globals are its own
        chains = [chain for chain in reads_of(code).chains if chain.is_global]
        if code.co_name == "<module>":  # from `eval`, whose other names are local
            chains = [chain for chain in chains if chain.name in namespace]
        if reads_of(code).reads_any_global:
            self.findings.guard_names(namespace, "the set of globals")
            names = [name for name in self.findings.originals.items(namespace) if not name.startswith("__")]
            chains += [Chain(name, True, (), Use.READ) for name in names]
        for chain in chains:
            self._chains.follow_global(namespace, builtins, chain)

    def _read_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._attributes.mention_methods(code)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.findings.guard_value(function, Link.ATTRIBUTE, name, f"{function.__name__}.{name}")
        cells = closure_cells(function)
        held = [self.findings.originals.slots(cell)["cell_contents"] for cell in cells.values()]
        self._closures.add((id(code), *map(id, held)))
        for chain in reads_of(code).chains:
            if not chain.is_global:
                self._chains.follow_cell(cells[chain.name], chain)
        self._follow_globals(code, function.__globals__, _builtins_of(function))
