"""The job that this process belongs to: choosing a backend, joining, and leaving."""
