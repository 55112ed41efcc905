"""Finds what a step can reach, gives it stand-ins there, and takes them out again with what it changed."""
