"""A hyperparameter search as text, as artifacts and as an HTML report."""
