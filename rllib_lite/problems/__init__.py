"""Users' data sets: reading them as people save them, and serving them row by row."""
