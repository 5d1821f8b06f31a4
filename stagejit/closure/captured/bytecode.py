"""Reads off a function's bytecode which names it loads, and what it takes from them."""

import dis
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_STORES = {"LOAD_DEREF": "STORE_DEREF", "LOAD_GLOBAL": "STORE_GLOBAL", "LOAD_ATTR": "STORE_ATTR"}
APPENDS = ("append", "extend", "appendleft", "add")


class Use(IntEnum):
    """What the code does with a value that it loads. Only a read makes the result depend on it."""

    READ = 0
    APPEND = 1  # calls a method that, on a built-in container, only adds to it
    STORE_INTO = 2
    COUNT = 3  # steps it by a constant, and stores it back


class Chain(NamedTuple):
    """A global or a closure cell, and the attributes and constant items that are taken from it at once."""

    name: str
    is_global: bool
    links: tuple[tuple[bool, Any], ...]  # whether each is an attribute, and its key
    use: Use  # of what it leads to
    is_given_a_constant: bool  # what it leads to is followed by a constant other than None, as a seed would be


class Reads(NamedTuple):
    chains: tuple[Chain, ...]
    attributes: frozenset[tuple[str, Use]]  # loaded from any object, or spelled as text for `getattr`
    stored_attributes: frozenset[str]
    imports: frozenset[str]


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _stores_back(code: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the operation two places after the load `at` goes back to where that load came from."""
    if code[at + 3].opname == "SWAP":
        return code[at + 2].argrepr.endswith("=")  # in place, and not a chained comparison
    wanted = "STORE_SUBSCR" if _is_subscript(code[at]) else _STORES.get(code[at].opname)
    for length, store in enumerate(code[at + 3 : at + 8]):
        if store.opname.startswith("STORE_"):
            holder, again = ([(x.opname, x.argval) for x in code[end - length : end]] for end in (at, at + 3 + length))
            return store.opname == wanted and holder == again and store.argval in (None, code[at].argval)
    return False


def _use(code: Sequence[dis.Instruction], at: int) -> Use:
    following = code[at + 1]
    if following.opname in _ATTRIBUTE_LOADS and following.argval in APPENDS:
        return Use.APPEND
    if following.opname not in _CONSTANT_LOADS:
        return Use.STORE_INTO if following.opname == "STORE_ATTR" else Use.READ
    operation = code[at + 2]
    if operation.opname == "BINARY_OP" and not _is_subscript(operation) and _stores_back(code, at):
        return Use.COUNT
    return Use.STORE_INTO if operation.opname == "STORE_SUBSCR" else Use.READ


def _chain(code: Sequence[dis.Instruction], at: int) -> Chain:
    first = code[at]
    links: list[tuple[bool, Any]] = []
    while _use(code, at) is Use.READ:
        # `x.a += 1` and `x[k] += 1` copy their holder before they read from it.
        is_constant = code[at + 1].opname in _CONSTANT_LOADS
        end = at + 1 + is_constant
        while code[end].opname == "COPY":
            end += 1
        if not (_is_subscript(code[end]) if is_constant else code[end].opname in _ATTRIBUTE_LOADS):
            break
        links.append((not is_constant, code[at + 1 if is_constant else end].argval))
        at = end
    following = next(each for each in code[at + 1 : at + 3] if each.opname != "PUSH_NULL")
    is_given_a_constant = following.opname in _CONSTANT_LOADS and following.argval is not None
    return Chain(first.argval, first.opname in _GLOBAL_LOADS, tuple(links), _use(code, at), is_given_a_constant)


@lru_cache(maxsize=4096)
def reads_of(function_code: CodeType) -> Reads:
    """Includes the functions, classes and comprehensions that are defined inside it."""
    code = [each for each in dis.get_instructions(function_code) if each.opname != "EXTENDED_ARG"]
    chains: list[Chain] = []
    attributes: set[tuple[str, Use]] = set()
    stored = {each.argval for each in code if each.opname == "STORE_ATTR"}
    imports = {each.argval for each in code if each.opname == "IMPORT_NAME"}
    for at, instruction in enumerate(code):
        kind, name = instruction.opname, instruction.argval
        if kind in _GLOBAL_LOADS or (kind in _CELL_LOADS and name in function_code.co_freevars):
            chains.append(_chain(code, at))
        elif kind in (*_ATTRIBUTE_LOADS, "IMPORT_FROM"):
            attributes.add((name, _use(code, at)))
    for constant in function_code.co_consts:
        if isinstance(constant, CodeType):
            inner = reads_of(constant)
            chains += [chain for chain in inner.chains if chain.is_global or chain.name in function_code.co_freevars]
            attributes |= inner.attributes
            stored |= inner.stored_attributes
            imports |= inner.imports
        else:
            texts = constant if isinstance(constant, tuple) else (constant,)
            attributes.update((text, Use.READ) for text in texts if isinstance(text, str))
    return Reads(tuple(chains), frozenset(attributes), frozenset(stored), frozenset(imports))
