"""The names of the metrics that a run of several agents adds to an episode's `info`.

`multi_agent/playing/results.py` computes them, and verdicts and reports read them. Each is shown as
its mean over episodes, with `info.` before its name. docs/multi-agent.md explains them.
"""

import re
from collections.abc import Iterable

AGENT_RETURN = "agent_return."
"""Before an agent's name: the sum of its rewards."""
POLICY_MEAN_RETURN = "policy_mean_return."
"""Before a policy's name: the mean of its agents' returns."""
SUMMED_RETURN = "summed_return"
"""The sum of the returns of which the episode's `return` is the mean."""
OUTCOMES = ("wins", "draws", "losses")
"""How a game can end for our side. The metric of its outcome is 1, and the other two are 0."""
OUR_RETURN = "return"
OPPONENT_RETURN = "opponent_return"
"""The mean return of the agents on our side, and of those that the opponent played."""
AGAINST = "vs_"
SIDE = "as_"


def against(opponent: str, metric: str, side: str | None = None) -> str:
    """The name of a `metric` of the games against `opponent`, or of those played from `side`."""
    if side is None:
        return f"{AGAINST}{opponent}.{metric}"
    return f"{AGAINST}{opponent}.{SIDE}{side}.{metric}"


def of_policy(policy: str, metric: str) -> str:
    """The name of a `metric` of one policy's update, in a run that trains several."""
    return f"policy.{policy}.{metric}"


def policies_in(metrics: Iterable[str]) -> list[str]:
    """The policies that have their own among an iteration's `metrics`. A run of one has none."""
    matches = [re.fullmatch(r"policy\.(.+)\.steps", name) for name in metrics]
    return [match[1] for match in matches if match]
