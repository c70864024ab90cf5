"""Work on stored runs: champions, sweeps, searches, evaluating and exporting."""
