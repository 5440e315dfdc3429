"""Ratios to the bare backends, measured side by side in one job. `make bench` runs `__main__`."""
