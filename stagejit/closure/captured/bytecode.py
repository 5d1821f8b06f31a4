"""Finds in a function's bytecode which variables it loads, and which attributes and items it reads from them."""

import dis
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_STORES = {"LOAD_DEREF": "STORE_DEREF", "LOAD_GLOBAL": "STORE_GLOBAL", "LOAD_ATTR": "STORE_ATTR"}
_PADDING = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES", "NOP", "NOT_TAKEN")
APPENDS = ("append", "extend", "appendleft", "add")
# These take attributes from their first argument by names that the caller's code needn't spell out.
REFLECTING_CALLS = ("getattr", "hasattr", "vars", "dir")
_REFLECTING_NAMES = ("__getattribute__", "__getstate__", "attrgetter", "methodcaller", "dumps")
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
# An expression such as `a.b.c`, as its names. It is empty for any other expression, whose value can't be predicted.
Operand = tuple[str, ...]


class Use(IntEnum):
    """What the code does with a value that it loads. Only a read makes the result depend on it."""

    READ = 0
    APPEND = 1  # calls a method that, on a built-in container, only adds to it
    STORE_INTO = 2  # assigns to one of its attributes or items
    COUNT = 3  # changes it by a constant and stores it back, as in `calls += 1`


class Step(NamedTuple):
    """An instruction, without the differences between versions of Python that don't matter here."""

    name: str
    value: Any
    line: int
    offset: int
    start: tuple[int, int | None]  # the line and the column of its expression
    depth: int  # of the stack after this step; two depths can be compared only if no jump lies between


class Chain(NamedTuple):
    """An expression such as `a.b["c"]`: a global or a closure variable, followed by attributes and constant items."""

    name: str
    is_global: bool
    links: tuple[tuple[bool, Any], ...]  # for each step, whether it is an attribute, and its name or key
    use: Use  # what the code does with the expression's value
    is_handed_on: bool = False  # whether the value is stored or passed on, and not called right there


class Lookup(NamedTuple):
    """The arguments of a call of `getattr`, `hasattr`, `vars` or `dir`."""

    subject: Operand
    name: Operand | str


class Reads(NamedTuple):
    """All that one function's bytecode shows about the state that it may read."""

    chains: tuple[Chain, ...]
    attributes: frozenset[tuple[str, Use]]  # loaded from any object, or spelled as text for `getattr`
    optional_attributes: frozenset[str]  # the attributes whose absence the code would notice
    stored_attributes: frozenset[str]
    lookups: dict[int, Lookup]  # by the position of the call among the steps
    reflected: frozenset[Operand]  # the objects whose attributes it reads without naming them, as by `__dict__`
    compared: frozenset[Operand]  # the objects that it compares by `==`, or passes to `str` or `repr`
    formatted: dict[int, Operand]  # the fields of f-strings, by the offset of the step that makes the text
    identified: frozenset[Operand]  # the objects that it compares by `is`
    reads_any_global: bool
    imports: frozenset[str]  # each module that a statement may name, with a dot for each relative level
    lines: dict[str, int]  # the line on which each name first appears


def _normalised(instruction: dis.Instruction) -> Iterator[tuple[str, Any]]:
    name, value = instruction.opname, instruction.argval
    if "_FAST" in name:  # one instruction may stand for two
        variables = value if isinstance(value, tuple) else [value]
        yield from zip(re.findall("(?:LOAD|STORE|DELETE)_FAST", name), variables)
    elif name == "BINARY_OP":
        yield "BINARY_SUBSCR" if instruction.argrepr == "[]" else name, instruction.argrepr
    elif name not in _PADDING:
        yield name, value


@lru_cache(maxsize=4096)
def steps_of(code: CodeType) -> tuple[Step, ...]:
    """The code's instructions, followed by a few empty steps so that looking ahead never runs off the end."""
    steps, depth = [], 0
    for instruction in dis.get_instructions(code):
        depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
        start = line, instruction.positions.col_offset if instruction.positions else None
        parts = list(_normalised(instruction))
        for at, (name, value) in enumerate(parts, 1):
            steps.append(Step(name, value, line, instruction.offset, start, depth - (len(parts) - at)))
    return (*steps, *[Step("", None, 0, len(code.co_code), (0, None), 0)] * 8)


def step_at(code: CodeType, offset: int) -> int:
    """The position of the step that a frame at `offset` is taking."""
    return bisect_left(steps_of(code), offset, key=attrgetter("offset"))


def call_in_progress(code: CodeType, offset: int) -> list[Step]:
    """The steps that lead up to the call at `offset`, from the start of the line on which that call starts."""
    steps, end = steps_of(code), step_at(code, offset)
    start = end
    while start and steps[start - 1].line >= steps[end].line:
        start -= 1
    return list(steps[start:end])


def _stores_back(code: Sequence[Step], at: int) -> bool:
    """Whether the operation two places after the load `at` goes back to where that load came from."""
    if code[at + 3].name == "SWAP":
        return code[at + 2].value.endswith("=")  # in place, and not a chained comparison
    wanted = "STORE_SUBSCR" if code[at].name == "BINARY_SUBSCR" else _STORES.get(code[at].name)
    for length, store in enumerate(code[at + 3 : at + 8]):
        if store.name.startswith("STORE_"):
            holder, again = ([x[:2] for x in code[end - length : end]] for end in (at, at + 3 + length))
            return store.name == wanted and holder == again and store.value in (None, code[at].value)
    return False


def _use(code: Sequence[Step], at: int) -> Use:
    following = code[at + 1]
    if following.name in _ATTRIBUTE_LOADS and following.value in APPENDS:
        return Use.APPEND
    if following.name not in _CONSTANT_LOADS:
        return Use.STORE_INTO if following.name == "STORE_ATTR" else Use.READ
    if code[at + 2].name == "BINARY_OP" and _stores_back(code, at):
        return Use.COUNT
    return Use.STORE_INTO if code[at + 2].name == "STORE_SUBSCR" else Use.READ


def _chain(code: Sequence[Step], at: int, call_starts: set[Any]) -> Chain:
    first = code[at]
    links: list[tuple[bool, Any]] = []
    while _use(code, at) is Use.READ:
        # `x.a += 1` and `x[k] += 1` copy their holder before they read from it.
        is_item = code[at + 1].name in _CONSTANT_LOADS
        end = at + 1 + is_item
        while code[end].name == "COPY":
            end += 1
        key = code[at + 1 if is_item else end].value
        # A constant slice makes a new container, so it names no item.
        if code[end].name not in (["BINARY_SUBSCR"] if is_item else _ATTRIBUTE_LOADS) or isinstance(key, slice):
            break
        links.append((not is_item, key))
        at = end
    is_called = code[at].start in call_starts
    return Chain(first.value, first.name in _GLOBAL_LOADS, tuple(links), _use(code, at), not is_called)


def _arguments(code: Sequence[Step], at: int) -> list[Sequence[Step]]:
    """The steps of each argument, if the value loaded at `at` is called directly and no argument has a branch."""
    base = code[at].depth
    ends: dict[int, int] = {}  # of each argument, which is the last step that leaves the stack at its depth
    for end in range(at + 1, len(code)):
        step = code[end]
        if "JUMP" in step.name or "FOR_ITER" in step.name or not step.name:
            break
        if step.depth <= base:
            if step.name != "CALL" or step.depth != base - 1 or not all(x + 1 in ends for x in range(step.value)):
                break
            bounds = [at, *(ends[x + 1] for x in range(step.value))]
            return [code[first + 1 : last + 1] for first, last in pairwise(bounds)]
        ends[step.depth - base] = end
    return []


def _path_before(code: Sequence[Step], at: int) -> Sequence[Step]:
    start = at - 1
    while code[start].name in _ATTRIBUTE_LOADS:
        start -= 1
    return code[start:at]


def _operand_before(code: Sequence[Step], at: int) -> Sequence[Step]:
    """The steps of the `a.b.c` just before `at`. There are none if a branch may have chosen the value."""
    path = _path_before(code, at)
    is_joined = any("JUMP" in x.name and path[0].offset < x.value <= code[at].offset for x in code)
    return () if is_joined else path


def _text(operand: Sequence[Step]) -> str | None:
    is_text = len(operand) == 1 and operand[0].name == "LOAD_CONST" and isinstance(operand[0].value, str)
    return operand[0].value if is_text else None


def _operand(steps: Sequence[Step]) -> Operand:
    is_path = steps and steps[0].name in VARIABLE_LOADS and all(x.name == "LOAD_ATTR" for x in steps[1:])
    return tuple(step.value for step in steps) if is_path else ()


def _fixed_operand(code: Sequence[Step], steps: Sequence[Step]) -> Operand:
    """The operand, provided that the function rebinds none of its names, so that it can be evaluated on entry."""
    if not (names := _operand(steps)):
        return ()
    variables = {x.value for x in code if x.name in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")}
    attributes = {x.value for x in code if x.name == "STORE_ATTR"}
    return () if names[0] in variables or not attributes.isdisjoint(names[1:]) else names


def _global_by_text(code: Sequence[Step], at: int) -> str | None:
    """The name in `globals()["name"]` or `globals().get("name")`."""
    if code[at + 2].name in _ATTRIBUTE_LOADS and code[at + 2].value == "get":
        return _text(next(iter(_arguments(code, at + 2)), []))
    return _text(code[at + 2 : at + 3]) if code[at + 3].name == "BINARY_SUBSCR" else None


def _imports(code: Sequence[Step], at: int) -> Iterator[str]:
    level, taken, name = code[at - 2].value, code[at - 1].value, code[at].value
    module = "." * level + name
    yield module
    if taken is None:
        yield name.partition(".")[0]
    yield from (f"{module}{'.' * bool(name)}{each}" for each in taken or ())


def attributes_in_format(text: str) -> Iterator[str]:
    for field in re.findall(r"\{([^{}\s]*)\}", text):
        yield from re.findall(r"\.(\w+)", field)


def _names_in_text(constant: Any) -> Iterator[str]:
    """The attribute names that a string constant could stand for, when passed to `getattr` or used as a format."""
    if isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _names_in_text(item)
    elif isinstance(constant, str):
        yield constant
        yield from attributes_in_format(constant)


@lru_cache(maxsize=4096)
def reads_of(function_code: CodeType) -> Reads:
    """What the code may read. That includes the attributes and outer variables that its nested functions use."""
    code = steps_of(function_code)
    chains: list[Chain] = []
    attributes = {(name, Use.READ) for name in _names_in_text(function_code.co_consts)}
    optional: set[str] = set()
    lookups: dict[int, Lookup] = {}
    reflected: set[Operand] = set()
    compared: set[Operand] = set()
    formatted: dict[int, Operand] = {}
    imports: set[str] = set()
    lines: dict[str, int] = {}
    identified: set[Operand] = set()
    reads_any_global = False
    stored = {step.value for step in code if step.name == "STORE_ATTR"}
    call_starts = {step.start for step in code if step.name.startswith("CALL")}
    own_names = {step.value for step in code if step.name == "STORE_NAME"}
    for at, (kind, name, line, *_) in enumerate(code):
        if kind in _GLOBAL_LOADS or (kind in _CELL_LOADS and name in function_code.co_freevars):
            if name not in own_names or function_code.co_name != "<module>":
                chains.append(_chain(code, at, call_starts))
        elif kind in (*_ATTRIBUTE_LOADS, "IMPORT_FROM"):
            attributes.add((name, _use(code, at)))
        else:
            if kind == "IMPORT_NAME":
                imports.update(_imports(code, at))
            elif kind == "COMPARE_OP" and name in ("==", "!="):
                compared.add(_operand(_path_before(code, at)))
            elif kind in _FORMATS:
                has_specification = code[at - 1].name == "LOAD_CONST"
                formatted[code[at].offset] = _operand(_path_before(code, at - has_specification))
            elif kind == "IS_OP":
                identified.add(_operand(_path_before(code, at)))
            elif kind == "MATCH_CLASS":
                optional.update(code[at - 1].value)
                attributes.update([("__match_args__", Use.READ)] if name else [])
            continue
        lines.setdefault(name, line)
        if kind in _GLOBAL_LOADS and name == "globals":
            text = _global_by_text(code, at)
            chains += [Chain(text, True, (), Use.READ)] if text else []
            reads_any_global |= not text
        elif kind in _GLOBAL_LOADS and name in REFLECTING_CALLS:
            if arguments := _arguments(code, at):
                attribute = arguments[1] if len(arguments) > 1 else ()
                call = at + 1 + sum(map(len, arguments))
                lookups[call] = Lookup(_operand(arguments[0]), _text(attribute) or _operand(attribute))
            else:
                reflected.add(())
        elif kind in _GLOBAL_LOADS and name in ("repr", "str", "ascii", "format"):
            compared.update(map(_operand, _arguments(code, at)))
        elif name == "__dict__":
            reflected.add(_fixed_operand(code, _operand_before(code, at)))
        elif name in _REFLECTING_NAMES:
            reflected.add(())
    if "AttributeError" in lines:
        optional.update(name for name, _ in attributes if name.isidentifier())
    for inner in [reads_of(x) for x in function_code.co_consts if isinstance(x, CodeType)]:
        chains += [chain for chain in inner.chains if not chain.is_global and chain.name in function_code.co_freevars]
        attributes |= inner.attributes
        lines = inner.lines | lines
    return Reads(
        tuple(dict.fromkeys(chains)),
        frozenset(attributes),
        frozenset(optional),
        frozenset(stored),
        lookups,
        frozenset(reflected),
        frozenset(compared - {()}),
        formatted,
        frozenset(identified - {()}),
        reads_any_global,
        frozenset(imports),
        lines,
    )
