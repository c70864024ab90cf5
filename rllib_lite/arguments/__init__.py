"""The arguments that a config passes to the user's code: their placeholders and credentials."""
