"""The collector and learner roles, the processes that they run in, and typed handles to them."""
