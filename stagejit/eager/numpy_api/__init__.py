"""NumPy's functions, composed from primitives. Importing a module registers those that it holds."""

from stagejit.eager.numpy_api import archives, creation, indexing, products, reductions, shapes, shortcuts, ufuncs

__all__ = ["archives", "creation", "indexing", "products", "reductions", "shapes", "shortcuts", "ufuncs"]
