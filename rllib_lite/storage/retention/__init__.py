"""What a run keeps: its pinned checkpoints, and the pruning of all that it no longer needs."""
