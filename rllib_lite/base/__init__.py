"""Small modules that many parts of the package share. They know nothing of runs."""
