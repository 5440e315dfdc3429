"""What ranks tell each other through the key-value store. It is used to connect, shut down and watch slow calls."""
