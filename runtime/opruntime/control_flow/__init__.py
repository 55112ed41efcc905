"""Graphs in graphs: branches, loops and batches, with the rules that transform them."""
