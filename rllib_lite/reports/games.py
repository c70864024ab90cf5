"""The results of a run of several agents as lines of text: its returns, and its games."""

from collections.abc import Mapping
from typing import Any

from rllib_lite.agents import game_metrics
from rllib_lite.agents.chunks import INFO
from rllib_lite.agents.game_metrics import OUTCOMES, against
from rllib_lite.reports.verdicts import REFERENCE_NAMES

GAME_LABELS = ("agents", "policies", *(f"vs {name}" for name in REFERENCE_NAMES))
"""The labels of the lines that `game_lines` may give."""
_PREFIXES = (game_metrics.AGENT_RETURN, game_metrics.POLICY_MEAN_RETURN, game_metrics.AGAINST)


def has_several_agents(info: Mapping[str, Any]) -> bool:
    """Whether `info`, the means of an evaluation, is that of a run of several agents."""
    return INFO + game_metrics.SUMMED_RETURN in info


def without_game_metrics(info: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics among `info` that the environment itself has reported."""
    if not has_several_agents(info):
        return dict(info)
    return {name: mean for name, mean in info.items() if not _is_game_metric(name)}


def _is_game_metric(name: str) -> bool:
    name = name.removeprefix(INFO)
    return name in (game_metrics.SUMMED_RETURN, *OUTCOMES) or name.startswith(_PREFIXES)


def meaning_of_return(info: Mapping[str, float]) -> str:
    """What to say after the mean return of an evaluation with the means `info`, if anything."""
    if not has_several_agents(info):
        return ""
    if INFO + OUTCOMES[0] in info:
        return ", the mean over opponents and sides"
    return f", the mean over agents; their sum is {info[INFO + game_metrics.SUMMED_RETURN]:.5g}"


def game_lines(info: Mapping[str, float]) -> dict[str, str | None]:
    """The return of each agent and policy, and how the games against each opponent have ended."""
    if not has_several_agents(info):
        return {}
    of_agents = _named(info, game_metrics.AGENT_RETURN)
    of_policies = _named(info, game_metrics.POLICY_MEAN_RETURN)
    lines: dict[str, str | None] = {}
    if of_agents:
        lines["agents"] = f"the return of each: {_listed(of_agents)}"
    if len(of_policies) > 1 and len(of_policies) != len(of_agents):
        lines["policies"] = f"the mean over the agents of each: {_listed(of_policies)}"
    for opponent in REFERENCE_NAMES:
        lines[f"vs {opponent}"] = _games_against(opponent, info)
    return lines


def _named(info: Mapping[str, float], prefix: str) -> dict[str, float]:
    """The metrics that begin with `prefix`, by the rest of their names."""
    start = INFO + prefix
    return {name.removeprefix(start): mean for name, mean in info.items() if name.startswith(start)}


def _listed(returns: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {mean:.5g}" for name, mean in returns.items())


def _games_against(opponent: str, info: Mapping[str, float]) -> str | None:
    if INFO + against(opponent, OUTCOMES[0]) not in info:
        return None
    text = _shares(opponent, None, info)
    by_side = _named(info, against(opponent, game_metrics.SIDE))
    sides = dict.fromkeys(name.rpartition(".")[0] for name in by_side)
    return ". ".join([text, *(f"As {side}: {_shares(opponent, side, info)}" for side in sides)])


def _shares(opponent: str, side: str | None, info: Mapping[str, float]) -> str:
    shares = {outcome: info[INFO + against(opponent, outcome, side)] for outcome in OUTCOMES}
    return ", ".join(f"{100 * share:.3g}% {outcome}" for outcome, share in shares.items())
