"""Ufuncs, operators, casts and the other functions that act on each element."""
