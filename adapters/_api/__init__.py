"""The public functions and classes, their gradients, and the job that `init` starts."""
