"""Running a user's program once for each episode, in a process that cannot outlive the run."""
