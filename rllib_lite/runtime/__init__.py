"""The run directory, the workers and the stage functions. Knows nothing of Prefect."""
