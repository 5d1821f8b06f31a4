"""Special functions. Each gives SciPy's own result when no argument is a tensor."""

from stagejit.special import *  # noqa: F403
from stagejit.special import __all__ as __all__
