"""The algorithms that learn from a replay buffer or from logs: SAC, DQN, IQL and cloning.

They are built from `replay.py` (the transitions), `networks.py` (actors and critics) and
`updates.py` (the loop over minibatches).
"""
