"""cloudpickle stores the bytecode of a transformed function, so the helpers that release 0.1.0's calls must stay."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same

pytest.importorskip("cloudpickle")
pytestmark = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds Python 3.11's bytecode")

STORED = Path(__file__).parents[1] / "fixtures" / "release_0_1_0" / "transforms.pickle"
X = np.array([1.0, 2.0])


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("grad", [X], 3 * X**2),
        ("value_and_grad", [X], (9.0, 3 * X**2)),
        ("jacobian", [X], 3 * X**2),
        ("hessian", [X], np.diag(6 * X)),
        ("hvp", [X, X], 6 * X**2),
        ("vmap", [X], X**3),
        ("compiled", [X], 3 * X**2),
    ],
)
def test_a_transform_of_the_sum_of_cubes_still_runs(name, args, expected):
    assert_same(pickle.loads(STORED.read_bytes())[name](*args), expected)
