"""The sections of a config, each with its settings and their checks."""
