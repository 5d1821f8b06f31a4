"""Reads off a function's bytecode which names it loads, and what it takes from them."""

import dis
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
APPENDS = ("append", "extend", "appendleft")


class Chain(NamedTuple):
    """A global or a closure cell, and the attributes and constant items that are taken from it at once."""

    name: str
    is_global: bool
    links: tuple[tuple[bool, Any], ...]  # whether each is an attribute, and its key
    is_incidental: bool  # what it leads to is written, but its value is not used
    is_called_bare: bool  # what it leads to is called without arguments


class Reads(NamedTuple):
    chains: tuple[Chain, ...]
    attributes: frozenset[str]  # loaded from any object, or spelled as text for `getattr`
    incidental_attributes: frozenset[str]
    imports: frozenset[str]


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


def _is_incidental(code: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the value that instruction `at` loads is only appended to, stored into, or counted up."""
    names = [each.opname for each in code[at + 1 : at + 4]]
    if names[0] in _ATTRIBUTE_LOADS:
        return code[at + 1].argval in APPENDS
    if names[0] not in _CONSTANT_LOADS:
        return names[0] == "STORE_ATTR"
    if names[1] != "BINARY_OP" or _is_subscript(code[at + 2]):
        return names[1] == "STORE_SUBSCR"
    stores_it_back = names[2].startswith("STORE_") and code[at + 3].argval == code[at].argval
    return stores_it_back or names[2] == "SWAP"


def _is_called_bare(code: Sequence[dis.Instruction], at: int) -> bool:
    following = next(each for each in code[at + 1 : at + 3] if each.opname != "PUSH_NULL")
    return following.opname in ("PRECALL", "CALL") and following.arg == 0


def _chain(code: Sequence[dis.Instruction], at: int) -> Chain:
    first = code[at]
    links: list[tuple[bool, Any]] = []
    while not _is_incidental(code, at):
        # `x.a += 1` and `x[k] += 1` copy their holder before they read from it.
        is_constant = code[at + 1].opname in _CONSTANT_LOADS
        end = at + 1 + is_constant
        while code[end].opname == "COPY":
            end += 1
        if not (_is_subscript(code[end]) if is_constant else code[end].opname in _ATTRIBUTE_LOADS):
            break
        links.append((not is_constant, code[at + 1 if is_constant else end].argval))
        at = end
    return Chain(
        first.argval, first.opname == "LOAD_GLOBAL", tuple(links), _is_incidental(code, at), _is_called_bare(code, at)
    )


@lru_cache(maxsize=4096)
def reads_of(function_code: CodeType) -> Reads:
    """Includes the functions and comprehensions that are defined inside it."""
    code = [each for each in dis.get_instructions(function_code) if each.opname != "EXTENDED_ARG"]
    chains: list[Chain] = []
    attributes: set[str] = set()
    incidental: set[str] = set()
    imports: set[str] = set()
    for at, instruction in enumerate(code):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL" or (
            instruction.opname == "LOAD_DEREF" and name in function_code.co_freevars
        ):
            chains.append(_chain(code, at))
        elif instruction.opname in _ATTRIBUTE_LOADS:
            (incidental if _is_incidental(code, at) else attributes).add(name)
        elif instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            (imports if instruction.opname == "IMPORT_NAME" else attributes).add(name)
    for constant in function_code.co_consts:
        if isinstance(constant, CodeType):
            inner = reads_of(constant)
            chains += [chain for chain in inner.chains if chain.is_global or chain.name in function_code.co_freevars]
            attributes |= inner.attributes
            incidental |= inner.incidental_attributes
            imports |= inner.imports
        else:
            attributes.update(
                x for x in (constant if isinstance(constant, tuple) else (constant,)) if isinstance(x, str)
            )
    return Reads(tuple(chains), frozenset(attributes), frozenset(incidental), frozenset(imports))
