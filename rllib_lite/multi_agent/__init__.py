"""The kind of agent that trains several agents of a PettingZoo environment, as teams or rivals.

`games/` steps the environments, `playing/` plays episodes in them, and `training/` updates the
policies. Each policy is a control policy, and `policy_set.py` holds them as one set of weights.
"""
