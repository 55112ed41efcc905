"""Indexing, masks, sorting and sets."""
