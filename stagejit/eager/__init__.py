"""`Tensor` and the autograd tape.

To read it in order: `tape.py` records an operation, `engine.py` runs a backward pass, `handle.py` adds writes and
views, and `tensor.py` is what users hold. `interception.py` is how a trace, a `vmap` or `verify` takes over.
"""
