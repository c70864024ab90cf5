"""A run's own copy of its problems, which it serves row by row."""
