"""The results of finished matches, as the columns that evaluations and metrics are made from.

An episode's return is the mean over our agents. `agents/game_metrics.py` names all that is given
beside it.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rllib_lite.agents import game_metrics
from rllib_lite.agents.chunks import INFO, Chunk
from rllib_lite.agents.episodes import Episode, info_fields, scalars_of
from rllib_lite.multi_agent.playing.match import Match
from rllib_lite.multi_agent.roster import Roster

_MOST_NAMED = 32
"""With more agents or policies than this, they get no metrics of their own."""
_MOST_SIDES_NAMED = 8


class Result(NamedTuple):
    """How an episode has come out for our side."""

    episode: Episode
    total: float
    """The mean of our agents' returns."""
    length: float
    is_cut_off: bool
    info: dict[str, float]


def result_of(match: Match, roster: Roster, success_return: float | None) -> Result:
    """The result of a match that is over."""
    our_agents = match.lineup.our_agents
    total = _mean_return(match, our_agents)
    last_infos = match.last_infos
    infos = [scalars_of(last_infos[agent]) for agent in our_agents if agent in last_infos]
    info = _means(infos)
    if "is_success" in info:
        info.setdefault("success", info["is_success"])
    elif success_return is not None:
        info.setdefault("success", float(total >= success_return))
    info |= _returns_by_name(match, roster)
    info |= _outcome(match, roster)
    return Result(match.episode, total, match.episode.length, match.is_cut_off, info)


def mean_result(results: Sequence[Result]) -> Result:
    """One result for all games of an evaluation's episode. A metric counts where a game has it."""
    return Result(
        episode=results[0].episode,
        total=fmean(result.total for result in results),
        length=fmean(result.length for result in results),
        is_cut_off=any(result.is_cut_off for result in results),
        info=_means([result.info for result in results]),
    )


def as_columns(results: Sequence[Result]) -> Chunk:
    """The columns that `finished_episodes` gives for a single agent."""
    episodes = [result.episode for result in results]
    columns = {
        "episode_id": np.array([episode.id for episode in episodes], np.int64),
        "problem_id": np.full(len(episodes), None),
        "seed": np.array([episode.seed for episode in episodes], np.int64),
        "return": np.array([result.total for result in results], float),
        "length": np.array([round(result.length) for result in results], np.int64),
        "success": np.array([result.info.get("success", np.nan) for result in results], float),
        "cut_off": np.array([result.is_cut_off for result in results], bool),
    }
    infos = [result.info for result in results]
    of_opponents = {
        name for info in infos for name in info if name.startswith(game_metrics.AGAINST)
    }
    for (_, name), values in info_fields(infos, always=of_opponents).items():
        columns[INFO + name] = values
    return columns


def _mean_return(match: Match, agents: Iterable[str]) -> float:
    """The mean over those of `agents` that have taken part, or 0 if none has."""
    returns = [match.returns[agent] for agent in agents if agent in match.returns]
    return fmean(returns) if returns else 0.0


def _means(infos: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values_by_name: dict[str, list[float]] = {}
    for info in infos:
        for name, value in info.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}


def _returns_by_name(match: Match, roster: Roster) -> dict[str, float]:
    """The returns of our agents and of the fixed policies, but not those of an opponent."""
    summed_return = sum(match.returns.get(agent, 0.0) for agent in match.lineup.our_agents)
    metrics = {game_metrics.SUMMED_RETURN: summed_return}
    our_agents = set(match.lineup.our_agents)
    names_agents = len(match.lineup.controllers) <= _MOST_NAMED
    for assignment in roster.assignments:
        agents = [agent for agent in assignment.agents if assignment.fixed or agent in our_agents]
        agents = [agent for agent in agents if agent in match.returns]
        if agents and len(roster.assignments) <= _MOST_NAMED:
            metrics[game_metrics.POLICY_MEAN_RETURN + assignment.name] = _mean_return(match, agents)
        if names_agents:
            for agent in agents:
                metrics[game_metrics.AGENT_RETURN + agent] = match.returns[agent]
    return metrics


def _outcome(match: Match, roster: Roster) -> dict[str, float]:
    """The metrics of a game against an opponent. We win if no other side has earned as much."""
    side = match.lineup.side
    opponent = match.lineup.opponent
    if not (side and opponent):
        return {}
    our_return = _mean_return(match, side.agents)
    their_returns = [_mean_return(match, other.agents) for other in roster.sides if other != side]
    their_best = max(their_returns)
    metrics = {
        game_metrics.against(opponent, game_metrics.OUR_RETURN): our_return,
        game_metrics.against(opponent, game_metrics.OPPONENT_RETURN): fmean(their_returns),
    }
    outcomes = (our_return > their_best, our_return == their_best, our_return < their_best)
    for name, has_happened in zip(game_metrics.OUTCOMES, outcomes, strict=True):
        metrics[name] = float(has_happened)
        metrics[game_metrics.against(opponent, name)] = float(has_happened)
        if len(roster.sides) <= _MOST_SIDES_NAMED:
            metrics[game_metrics.against(opponent, name, side.name)] = float(has_happened)
    return metrics
