"""What generates a language model's answers."""
