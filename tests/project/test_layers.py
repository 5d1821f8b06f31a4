"""What the architecture page says of the compiler's source, beyond the imports that import-linter checks."""

import ast
import re
from pathlib import Path

import pytest

from stagejit import ops
from stagejit.ir.primitive import Primitive

SOURCE = Path(ops.__file__).parents[1]
COMPILER = ("ir", "ops", "stages", "fuse", "backends")
PRIMITIVE_VARIABLES = {
    name for module in vars(ops).values() for name, x in getattr(module, "__dict__", {}).items() if type(x) is Primitive
}


def syntax_of(package):
    for path in sorted((SOURCE / package).rglob("*.py")):
        yield from ((f"{path.name}:{getattr(x, 'lineno', 0)}", x) for x in ast.walk(ast.parse(path.read_text())))


@pytest.mark.parametrize("package", COMPILER)
def test_the_compiler_names_no_module_above_it_in_a_string(package):
    above = {path.stem for path in SOURCE.iterdir()} - {*COMPILER}
    strings = [(at, x.value) for at, x in syntax_of(package) if isinstance(x, ast.Constant) and type(x.value) is str]
    assert [at for at, text in strings if (found := re.match(r"stagejit\.(\w+)", text)) and found[1] in above] == []


@pytest.mark.parametrize("package", ["stages", "fuse", "backends"])
def test_no_pass_asks_which_primitive_a_node_applies(package):
    """A pass may emit a primitive, as `derive` does `add`. It may not compare with one, or with its name."""

    def is_specific(x):
        is_name = isinstance(x, ast.Attribute) and x.attr == "name" and "primitive" in ast.unparse(x.value)
        return is_name or (isinstance(x, ast.Name) and x.id in PRIMITIVE_VARIABLES)

    assert {"add", "where", "opaque"} <= PRIMITIVE_VARIABLES
    comparisons = [(at, x) for at, x in syntax_of(package) if isinstance(x, ast.Compare)]
    about_primitives = [(at, x) for at, x in comparisons if "primitive" in ast.unparse(x)]
    assert [at for at, x in about_primitives if any(map(is_specific, ast.walk(x)))] == []
