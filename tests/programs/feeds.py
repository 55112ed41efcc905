import numpy as np


def streams(rng):
    """i -> a fresh generator for call i."""
    seed = int(rng.integers(2**31))
    return lambda i: np.random.default_rng([seed, i])
