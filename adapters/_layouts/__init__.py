"""Which rank holds which piece of a tensor, and the transfers from one layout to another. Nothing here communicates."""
