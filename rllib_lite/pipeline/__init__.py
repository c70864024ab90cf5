"""A run below the flow: opening it, its loop, its sources and its stages."""
