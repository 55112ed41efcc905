"""Kernel graphs: the execution order, its cached runtime info, and the memory plan."""
