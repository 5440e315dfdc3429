"""Moving data between the ranks of one host through memory that they share, on every backend."""
