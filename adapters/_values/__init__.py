"""Nested values, to and from headers and flat buffers. Nothing here communicates."""
