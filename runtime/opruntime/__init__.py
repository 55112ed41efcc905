"""Run a NumPy or CuPy training step at native speed, unedited."""
