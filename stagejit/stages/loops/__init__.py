"""Control flow in a graph. One primitive, `scan`, stands for every loop, branch and checkpoint.

form.py          what a scan's operands, results and attributes mean, and a draft from which passes build one
running.py       runs a scan from Python, one iteration at a time
saving.py        which of its values a gradient flows through, and which it stacks for its derivative
reversal.py      the reversed scan that is its derivative
counted_call.py  the node that holds the stacks of a loop whose count depends on data
chunks.py        a scan as a scan over shorter ones, which saves less
batching.py      a scan under `vmap`, where each example may have its own count
invariants.py    moves the work that is the same in every iteration out of it
primitive.py     the record that declares it
"""
