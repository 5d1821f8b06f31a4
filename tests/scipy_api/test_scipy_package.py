import subprocess
import sys

import pytest

import stagejit as sj

FIRST_USE = """
import sys
import stagejit as sj
assert not [name for name in sys.modules if name.startswith("stagejit.scipy.")]
total = sj.compile(lambda x: sj.scipy.special.logsumexp(x), backend="numpy")
assert total(sj.tensor([3.0])) == total(sj.tensor([3.0])) == 3 and total.hits == 1
"""


def test_a_submodule_is_imported_on_first_use_even_in_a_trace():
    subprocess.run([sys.executable, "-W", "error", "-c", FIRST_USE], check=True)


def test_a_missing_submodule_lists_the_others():
    with pytest.raises(AttributeError, match="special"):
        sj.scipy.cluster  # noqa: B018
