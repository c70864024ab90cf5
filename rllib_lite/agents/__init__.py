"""The `Agent` seam, and what its kinds share: episodes, collecting in groups, and evaluation.

The kinds are the packages `control` and `language`. `workers/agents.py` chooses between them.
"""
