"""Tools that a language model calls."""
