"""`jit`: from a call of a step to the trace that replays it.

`jit` keeps the entries, and `entries` makes one: `state` finds the inputs, `running` calls the step under a
`call_trace` with `interception` in force, and `guards` and `results` give later calls their first and last steps.
"""
