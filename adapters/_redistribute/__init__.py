"""Layouts of sharded tensors, and moving values between them."""
