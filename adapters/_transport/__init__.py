"""Moving bytes: the interfaces that a backend implements, and shared memory (`shm_*`, `native/`) within a host."""
