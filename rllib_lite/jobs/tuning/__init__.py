"""A hyperparameter search: its trials, their early stopping, and the confirmation of the winner.

`space.py` reads the ranges, and `proposals.py` has Optuna choose values from them. `search.py`
takes the trials in a fixed order, and `halving.py` says which of them stop early. `confirmation.py`
then trains the best again on fresh seeds. `record.py` stores all that has been decided, and
`running.py` ties these together.
"""
