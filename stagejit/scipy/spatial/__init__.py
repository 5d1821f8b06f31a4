"""Distances between points."""

from stagejit.scipy.spatial import distance

__all__ = ["distance"]
