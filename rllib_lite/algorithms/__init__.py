"""Advantages, losses and the update that applies them."""
