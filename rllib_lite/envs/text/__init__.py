"""Environments whose observations and actions are text, and the calling of reward functions.

docs/language.md has the contract that a text environment must keep.
"""
