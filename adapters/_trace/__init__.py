"""Trace files: their format, and what `rankgroup trace` makes of them."""
