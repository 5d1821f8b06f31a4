"""Optimisers, named as in PyTorch, whose whole steps compile."""

from stagejit.optim.first_order import SGD, Adam, AdamW
from stagejit.optim.lbfgs import LBFGS
from stagejit.optim.optimizer import Optimizer

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Optimizer"]
