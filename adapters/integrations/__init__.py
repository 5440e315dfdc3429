"""rankgroup under other libraries. Each module imports its library, so import only the one that you need."""
