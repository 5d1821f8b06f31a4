"""The ATen operators that are compiled: each is written with our own tensors, or decomposed by PyTorch's tables."""

from importlib import import_module

from stagejit.interop.torch.operators.table import DECOMPOSITIONS, DRAWS, DTYPES, LOWERINGS, VIEWS

__all__ = ["DECOMPOSITIONS", "DRAWS", "DTYPES", "LOWERINGS", "VIEWS"]

# Importing a module registers its lowerings. The last three build on those of the others.
_MODULES = """
    pointwise special_functions activations reductions movement indexing layers images resampling
    linear_algebra gradients foreach complex_numbers
"""
for _module in _MODULES.split():
    import_module(f"{__name__}.{_module}")
