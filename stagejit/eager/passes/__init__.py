"""Runs a repeated backward pass through compiled functions as one stage.

- `outline.py` describes a part of the tape apart from its arrays, and builds a tape from such a description.
- `cache.py` notices that an outline repeats, and keeps its plan.
- `plan.py` makes the plan, by letting the engine walk a copy of the tape that holds graph values in place of arrays.
  So the stage does what the walk would, and a pass that would raise an error is never compiled.
- `fold.py` is the one node that stands for all the nodes that a recorded pass would have added to the tape.
- `patterns.py` finds the symbolic sizes that let one plan serve every batch size.
"""
