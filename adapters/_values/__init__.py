"""Calls on any value: taking it apart into tensors for `_collectives`, and putting the result together."""
