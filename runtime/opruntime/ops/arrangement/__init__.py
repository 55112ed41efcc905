"""Making arrays, asking about them, and moving their elements about."""
