"""The collectives, written once over the primitives of any backend."""
