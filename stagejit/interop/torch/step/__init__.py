"""`stagejit.torch.compile`: a whole training step, recorded at PyTorch's dispatcher and replayed as native code.

1. On a cache miss the step runs in PyTorch, and that run is the call's result. Meanwhile `recorder.py` lists its
   operators as events (`events.py`), `interception.py` adds what the dispatcher doesn't see, and `state.py` finds the
   Python state that it reads.
   `scripts.py` runs TorchScript so that it can be seen, with the functions of `script_operators.py`. The steps of
   `optimisers.py` and `schedulers.py` are single events.
   When sizes change, `rehearsal.py` repeats an earlier call (`guide.py`) on fake tensors, with the symbols of
   `sizes.py` and the compositions of `stand_ins.py`.
2. When the guards (`guards.py`) first pass again, `planning.py` divides the events into compiled parts and operators
   that stay in PyTorch. `translation.py` builds each part's graph.
3. `replay.py` generates the function that runs the plan and commits its effects.

`function.py` looks a call up in the cache (`cache.py`), and decides when to record and when to run eagerly.
"""
