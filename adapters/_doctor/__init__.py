"""`rankgroup doctor`: what works here, found by running it."""
