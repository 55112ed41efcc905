"""Plain Python loops that are traced for one iteration, and not for each. Start with Note [Rolling] in `loops.py`."""
