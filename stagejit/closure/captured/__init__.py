"""Finds and guards a function's captured state: all that it reads besides its array arguments.

A replay runs none of the user's Python, so each global, closure variable and attribute that the trace depended on needs
a guard, which makes the call a cache miss if the value has changed. The guards are found while the function is traced:

1. `watching.py` reports each function that starts to run to `observer.py`, which reads its bytecode (`bytecode.py`) for
   the names that it uses. `hazards.py` lists the calls that no guard can make safe, such as reading the clock, and
   `settings.py` those that a guard can simply repeat, such as `np.geterr()`.
2. `chains.py` and `attributes.py` follow the names to values, and `search.py` looks inside each value for more.
   `findings.py` collects the results as *facts* (`facts.py`). A fact says which value was found under which key of
   which *holder*, where a holder is any object, container or closure cell that refers to other values.
3. `state.py` generates a guard for each fact. It is the entry point for the rest of stagejit.
"""
