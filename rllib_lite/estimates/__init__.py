"""Estimating a policy's return from a log, by playing it in models that were fitted to that log.

`model/` learns how a step goes and how the log acts. `playing.py` plays a policy there, and
`judging.py` decides what the returns show. The stages in `pipeline/verdict/estimating.py` call
`worker.py`. `judging.py` and `results.py` do without torch.
"""
