"""Backward through the operations, built from the operations."""
