"""The parts of `stagejit.trace`: the tracer, the record of a trace, and its effects.

A function's *operands* are the arrays among its arguments, followed by the tensors that it captured. Inside the trace
a proxy stands for each, so tracing changes nothing outside. What the function did to the proxies is recorded as
effects, which each replay then commits.
"""
