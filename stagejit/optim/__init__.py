"""Optimisers, named as in PyTorch, whose whole steps compile; and a bridge to SciPy's."""

from stagejit.optim.bridge import Objective, minimize
from stagejit.optim.first_order import SGD, Adam, AdamW
from stagejit.optim.lbfgs import LBFGS
from stagejit.optim.optimizer import Optimizer

__all__ = ["LBFGS", "SGD", "Adam", "AdamW", "Objective", "Optimizer", "minimize"]
