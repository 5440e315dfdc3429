"""The folder that `rankgroup run` puts on PYTHONPATH. It is a package only so that it gets installed."""
