"""Running calls in order: queues, deadlines, diagnosis, recovery, and the flight recorder with its traces."""
