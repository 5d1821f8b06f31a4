"""Helpers for the tests of code that uses stagejit. Only the strategies need Hypothesis."""

from stagejit.testing.assertions import assert_all_fused, assert_compiled, assert_graph_contains
from stagejit.testing.checks import check_module, check_trace
from stagejit.testing.strategies import programs, tensors

__all__ = [
    "assert_all_fused",
    "assert_compiled",
    "assert_graph_contains",
    "check_module",
    "check_trace",
    "programs",
    "tensors",
]
