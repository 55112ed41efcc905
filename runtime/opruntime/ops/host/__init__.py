"""Calls that NumPy, SciPy or CuPy make on each run: library nodes and random draws."""
