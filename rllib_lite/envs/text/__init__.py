"""Environments with text in and out. docs/language.md has the contract."""
