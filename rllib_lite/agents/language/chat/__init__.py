"""Between messages and tokens, as the chat template of a model has it."""
