"""The page of supported functions, and the parameters that it lists."""

import inspect
import runpy
from pathlib import Path

import numpy as np

from stagejit.eager.tensor import IMPLEMENTATIONS


def test_page_is_up_to_date():
    script = runpy.run_path(Path(__file__).parents[1] / "docs" / "generate_functions.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/generate_functions.py"


def test_parameters_have_numpys_names_and_places():
    def positional(function):
        return [x for x in inspect.signature(function).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]

    # Older releases of NumPy have no signatures for the functions that are written in C.
    functions = [x for x in IMPLEMENTATIONS if inspect.isfunction(getattr(x, "__wrapped__", None))]
    assert np.einsum in functions
    for function in functions:
        for theirs, ours in zip(positional(function), positional(IMPLEMENTATIONS[function])):
            assert theirs.kind is theirs.POSITIONAL_ONLY or ours.name == theirs.name, function
