"""Playing episodes with a policy, for training and for evaluation."""
