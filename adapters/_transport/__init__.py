"""The interface that a backend implements, and the byte buffers that are passed through it."""
