"""The parts of `stagejit.trace`.

A function's *operands* are the arrays among its arguments, followed by the tensors that it captured.
Each has a proxy inside the trace, so tracing never changes anything outside it.
"""
