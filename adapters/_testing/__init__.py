"""The pytest plugin, beyond the few hooks in `pytest_rankgroup` that every project loads."""
