"""The ATen operators that are compiled: each is written with our own tensors, or decomposed by PyTorch's tables."""

from stagejit.interop.torch.operators import activations, images, indexing, layers, movement, pointwise, reductions
from stagejit.interop.torch.operators.table import DECOMPOSITIONS, DTYPES, LOWERINGS, VIEWS

__all__ = ["DECOMPOSITIONS", "DTYPES", "LOWERINGS", "VIEWS"]
__all__ += ["activations", "images", "indexing", "layers", "movement", "pointwise", "reductions"]
