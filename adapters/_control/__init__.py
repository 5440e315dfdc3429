"""What ranks tell each other through the key-value store. It carries no data, and is idle while calls succeed."""
