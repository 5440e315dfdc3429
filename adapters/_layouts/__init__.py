"""Where the pieces of a tensor lie, and the transfers from one layout to another. Nothing here communicates."""
