"""A run directory in an object store. docs/architecture.md says how it stays one owner's."""
