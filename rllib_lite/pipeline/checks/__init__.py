"""What is checked before a cluster starts. None of it changes a run directory."""
