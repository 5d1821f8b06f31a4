"""What a function reads besides its arguments: finding it, and guarding it.

1. `watching.py` reports each function that runs in a trace to `observer.py`, which reads its bytecode for the names
   that it uses. `hazards.py` knows the calls that no guard can stand for, and `settings.py` those that a guard can
   repeat.
2. `chains.py` and `attributes.py` follow the names to values, and `search.py` looks into each value for more.
   `findings.py` collects the results as facts, each of which says what was found where.
3. `state.py`, which the rest of stagejit calls, generates a guard for each fact.
"""
