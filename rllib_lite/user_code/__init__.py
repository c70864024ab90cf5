"""What of the user's a result depends on: their modules, notebook cells and data files."""
