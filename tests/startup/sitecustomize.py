"""Python runs this as each of the tests' processes starts, since conftest.py puts its folder on PYTHONPATH."""

import gc

gc.set_threshold(250_000)  # importing SciPy, JAX or PyTorch makes many objects and hardly any garbage
