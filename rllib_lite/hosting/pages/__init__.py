"""What the Prefect UI shows of our flow runs: their artifacts, tags and logs, and the ranking."""
