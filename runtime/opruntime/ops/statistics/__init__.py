"""Reductions, moments, quantiles, counts and differences."""
