"""The user's modules, notebook cells and data files that a run's results depend on.

Their digests show a resumed run whether any of them has changed since it began.
"""
