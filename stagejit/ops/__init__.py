"""The primitives, one declaration each, by family."""

from stagejit.ops import arithmetic, contraction, indexing, movement, reductions, rounding, transcendental

__all__ = ["arithmetic", "contraction", "indexing", "movement", "reductions", "rounding", "transcendental"]
