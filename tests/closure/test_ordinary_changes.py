"""After any ordinary change of captured state, a compiled function gives eager's result: by a retrace, or aloud."""

import contextlib
import re
import sys
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import derivatives, hit, leaf

import stagejit as sj

PRELUDE = """
import abc, argparse, array, builtins, collections.abc, concurrent.futures, configparser, contextlib, contextvars, copy
import ctypes, dataclasses, datetime, enum, fractions, functools, importlib, io, itertools, logging, math, operator, os
import queue, random, secrets, sys, threading, time, types, typing, uuid, warnings, weakref
import numpy as np, scipy.constants, scipy.integrate, scipy.interpolate, scipy.sparse.linalg, scipy.spatial, scipy.stats
import stagejit as sj
from dataclasses import dataclass, field
from types import SimpleNamespace as NS
FIRST_DRAW = np.random.default_rng(0).random()
"""
FILE = "<program>"


class Program(NamedTuple):
    statements: str
    read: str
    change: str | None
    warning: str


def programs(kind):
    text = Path(__file__).with_name("ordinary_changes.txt").read_text()
    pattern = rf"^== {kind} ([^:\n]*)(?:: (.*))?\n((?:.+\n)*?)read: (.*)\n(?:change: (.*)\n)?"
    found = re.findall(pattern, text, re.MULTILINE)
    assert len(found) == text.count(f"\n== {kind} ")
    cases = [
        pytest.param(Program(body, read, change or None, words), id=name) for name, words, body, read, change in found
    ]
    return pytest.mark.parametrize("program", cases)


@pytest.fixture
def loaded(program, monkeypatch, tmp_path):
    """The program's compiled function, and a function that makes its change."""

    def module(name, text, path=None):
        made = types.ModuleType(name)
        made.__file__ = path
        monkeypatch.setitem(sys.modules, name, made)
        exec(compile(text, FILE, "exec"), vars(made))
        return made

    with contextlib.ExitStack() as stack:
        namespace = vars(module("program", PRELUDE))
        namespace.update(module=module, patch=monkeypatch, path=tmp_path / "file", need=pytest.importorskip)
        namespace.update(cleanup=stack.callback)
        exec(compile(f"{program.statements}def f(x): return x**3 * ({program.read})", FILE, "exec"), namespace)
        yield sj.compile(namespace["f"], backend="numpy"), lambda: exec(program.change, namespace)


def factor(f):
    """The k in k * x**3, which the value and two derivatives must agree on."""
    x = leaf(2.0)
    y = f(x)
    k = y.item() / 8
    assert derivatives(y, x, 2) == pytest.approx([12 * k, 12 * k])
    return k


def assert_hits_without_the_program(f, k):
    ran, earlier = [], sys.getprofile()
    sys.setprofile(lambda frame, _event, _argument: frame.f_code.co_filename == FILE and ran.append(frame.f_code))
    try:
        with hit(f):
            assert factor(f) == k
    finally:
        sys.setprofile(earlier)
    assert not ran


@programs("guarded")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_change_is_seen_and_the_function_stays_compiled(loaded):
    f, change = loaded
    assert factor(f) == factor(f) == 1  # the first call may fill a cache
    assert_hits_without_the_program(f, 1)
    change()
    assert factor(f) == factor(f) == 5
    assert_hits_without_the_program(f, 5)


@programs("unchanged")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_ordinary_code_compiles_at_once_and_goes_on_hitting(loaded):
    f, change = loaded
    assert factor(f) == 1
    assert_hits_without_the_program(f, 1)
    change()
    assert_hits_without_the_program(f, 1)


@programs("eager")
def test_what_cannot_be_guarded_runs_eagerly_with_one_warning(loaded, program):
    f, change = loaded
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        before = [factor(f) for _ in range(3)]
        if program.change:
            change()
            assert [*before, *(factor(f) for _ in range(3))] == [1, 1, 1, 5, 5, 5]
        else:
            assert len(set(before)) == 3 or program.read.startswith("1 + 0 *")  # which a coarse clock needs
    (message,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert re.search(rf"f runs eagerly: {FILE}:\d+: .*({program.warning})", message)
    assert "; " in message and f.hits == 0
    assert re.search(rf"fallback to eager, \d+ call\(s\): .*({program.warning})", f.jit_debug_info())
