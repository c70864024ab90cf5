"""The two roles that do a run's computing, and the means by which the flow calls them.

A collector (`collector.py`) plays episodes, and a learner (`learner.py`) updates the policy. Each
runs in Ray workers or in the flow's own process. `provisioning.py` builds them, and a stage calls
them through a `Handle` (`handles.py`).
"""
