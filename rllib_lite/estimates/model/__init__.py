"""What is learned from a log: its dynamics, its behaviour, and which steps it covers."""
