"""Playing episodes of several agents, for training (`collector.py`) and to score (`evaluator.py`).

`player.py` has the loop. It asks the `controllers.py` for actions, which `lineups.py` has given
their agents, and passes those to each slot's `match.py`.
"""
