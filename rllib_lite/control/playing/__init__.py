"""Playing episodes with a control policy, and writing their steps into a batch."""
