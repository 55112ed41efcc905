"""`rt.jit`: captures a Python function, guards what the trace assumed, and replays it."""
