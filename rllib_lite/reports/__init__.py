"""Runs as text, pictures and pages."""
