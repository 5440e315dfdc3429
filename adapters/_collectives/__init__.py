"""Checked collectives and messages on given tensors, with inputs, outputs, an op and a root."""
