"""Work on stored runs: champions, sweeps, evaluating and exporting."""
