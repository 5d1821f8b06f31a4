"""`tree_map` and `tree_leaves`. Where JAX's apply, they are the oracle."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from extras import optional

from stagejit.func import tree_leaves, tree_map

jax = optional("jax")
Pair = namedtuple("Pair", "left right")


@dataclass
class Layer:
    w: object
    width: int = 3


@pytest.mark.parametrize(
    ("trees", "is_leaf"),
    [
        ([1], None),
        ([None], None),
        ([[1, (2, None), {"a": "text", "b": ()}, Pair(3, [4]), OrderedDict(z=1, a=2)]], None),
        ([{"a": 1, "b": 2}, {"b": 20, "a": 10}], None),
        ([[1, None], [[2, 3], None], [{"deeper": 4}, None]], None),
        ([[1, None], [2, 3]], lambda x: x is None),
        ([{"a": (1, 2), "b": [3]}], lambda x: isinstance(x, tuple)),
    ],
)
def test_results_match_jax(trees, is_leaf):
    def shown(*leaves):
        return repr(leaves)

    assert tree_map(shown, *trees, is_leaf=is_leaf) == jax.tree.map(shown, *trees, is_leaf=is_leaf)
    assert sorted(map(repr, tree_leaves(trees[0], is_leaf))) == sorted(map(repr, jax.tree.leaves(trees[0], is_leaf)))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": [1, 2]}, {"a": [1]}, r"rest\[0\]\['a'\] must be .* 2 items, not a list of 1"),
        ({"a": [1]}, {"a": (1,)}, r"rest\[0\]\['a'\] is a tuple, but the first tree has a list"),
        ([{"a": 1}], [{"b": 1}], r"rest\[0\]\[0\] must be a dict with the keys \['a'\], not one with the keys \['b'\]"),
        ([1, None], [1, 2], r"rest\[0\]\[1\] is a value of type int, but the first tree has None"),
        ([Layer([1.0])], [Layer(1.0)], r"rest\[0\]\[0\]\.w must be a tuple or a list"),
        (Layer(1.0), Pair(1.0, 3), r"rest\[0\] must be a Layer"),
        (Layer(1.0, 0), Layer(1.0, np.ones(2)), r"rest\[0\]\.width holds an array, but .* the setting 0"),
    ],
)
def test_a_mismatch_is_named_by_its_path(first, second, message):
    with pytest.raises(ValueError, match=message):
        tree_map(pytest.fail, first, second)


def test_only_the_arrays_and_floats_of_a_dataclass_are_leaves():
    assert tree_map(lambda x, y: x + y, Layer([1.0, "relu"]), Layer([2.0, "relu"])) == Layer([3.0, "relu"], 3)
    assert tree_leaves({"b": Layer(1.0), "a": 2}) == [1.0, 2]


def test_is_leaf_reaches_the_settings_of_a_dataclass():
    assert tree_map(lambda x: 2 * x, Layer(1.0), is_leaf=lambda x: isinstance(x, int)) == Layer(2.0, 6)
    assert tree_leaves([Layer(1.0)], lambda x: isinstance(x, Layer)) == [Layer(1.0)]


def test_a_dataclass_without_data_is_a_leaf():
    assert tree_leaves([Layer("none")]) == [Layer("none")]
