"""Communicators: running calls in order, with a deadline on every wait and a diagnosis when one passes."""
