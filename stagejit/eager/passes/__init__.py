"""Runs a repeated backward pass through compiled functions as one stage.

- `outline.py` describes a part of the tape apart from its arrays, and reads such a description back.
- `cache.py` notices that an outline repeats, and keeps its plan.
- `candidates.py` groups the outlines that have no plan yet.
- `twin.py` lets the engine walk a copy of the tape that holds graph values in place of arrays. So the stage does what
  the walk would, and a pass that would raise an error is never compiled.
- `plan.py` compiles the graph of that walk, runs it, and changes the tape as the walk would.
- `fold.py` is the one node that stands for all the nodes that a recorded pass would have added to the tape.
- `guessing.py` guesses the next plan, and `recognition.py` checks a short pass against that guess, with no search.
- `patterns.py` finds the symbolic sizes that let one plan serve every batch size.
"""
