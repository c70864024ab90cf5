"""The algorithms that draw single steps from stored data, and what they are built from."""
