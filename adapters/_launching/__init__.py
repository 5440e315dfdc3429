"""Starting jobs on this host, for the pytest plugin and `rankgroup doctor`."""
