"""Functions of functions: `grad` and its kin."""
