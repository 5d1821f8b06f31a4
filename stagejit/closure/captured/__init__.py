"""What a function reads besides its arguments: finding it, and guarding it.

`watching.py` reports each function that runs in a trace. `observer.py` reads its bytecode for the names that it
uses, and `search.py` follows those to values, as `facts.py`. `hazards.py` knows the calls that no guard can stand
for, and `settings.py` those that a guard can repeat. `state.py` is the package's face, and generates the guards.
"""
