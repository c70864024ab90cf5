"""Agents that are a network from observations to actions."""
