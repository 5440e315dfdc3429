"""rankgroup under other libraries. Each public module may import its library, so import only the one that you need."""
