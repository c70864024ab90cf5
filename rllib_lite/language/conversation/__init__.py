"""One episode's conversation: its prompts, the model's answers, and the tokens to train on."""
