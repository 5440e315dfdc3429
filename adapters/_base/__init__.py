"""What every layer shares: errors, deadlines, the backend interface, launchers and the store."""
