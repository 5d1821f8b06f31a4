"""The generated reference pages, and the parameters that they list."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

from stagejit.eager.tensor import IMPLEMENTATIONS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("generator", ["generate_functions.py", "generate_api.py", "generate_scipy.py"])
def test_page_is_up_to_date(generator, monkeypatch):
    if not hasattr(np, "matvec"):
        pytest.skip("the pages list functions and parameters that came with NumPy 2.2")
    monkeypatch.syspath_prepend(DOCS)
    script = runpy.run_path(DOCS / generator)
    assert script["PAGE"].read_text("utf-8") == script["page"](), f"run python docs/{generator}"


def test_parameters_have_numpys_names_and_places():
    def positional(function):
        return [x for x in inspect.signature(function).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]

    # Older releases of NumPy have no signatures for the functions that are written in C.
    functions = [x for x in IMPLEMENTATIONS if inspect.isfunction(getattr(x, "__wrapped__", None))]
    assert np.einsum in functions
    for function in functions:
        for theirs, ours in zip(positional(function), positional(IMPLEMENTATIONS[function])):
            assert theirs.kind is theirs.POSITIONAL_ONLY or ours.name == theirs.name, function
