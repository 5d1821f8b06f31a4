"""Chooses how each gradient inside a traced function is taken: in reverse, as it was written, or by forward sweeps.

`choice.py` lists the passes, and docs/modes.md explains them.
"""
