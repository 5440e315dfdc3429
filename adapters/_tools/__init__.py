"""The `rankgroup` command with its subcommands, and the pytest plugin."""
