"""The gradient rules of library functions, by family. See ../library_gradients.py."""
