"""Every op against NumPy, from one table."""
