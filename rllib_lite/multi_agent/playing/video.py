"""Filming one evaluation episode of several agents, all of which the run's own policies play."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rllib_lite.agents.episodes import Episode
from rllib_lite.agents.stand_ins import Others
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.control.video import MOST_STEPS, rendering, save_gif
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.multi_agent.playing.evaluator import GameEvaluator
from rllib_lite.multi_agent.playing.match import Match
from rllib_lite.multi_agent.policy_set import load_networks


def film(
    config: Config,
    settings: MultiAgentConfig,
    others: Others,
    factory: EnvFactory,
    episode: Episode,
    path: Path,
) -> None:
    """Play `episode` greedily with `others.own_weights`, and save its frames at `path`."""
    networks = load_networks(others.read(others.own_weights))
    evaluator = GameEvaluator(config, settings, networks, rendering(factory), 1, MOST_STEPS)
    with contextlib.closing(evaluator):
        (lineup,) = evaluator.lineups(None, others)
        env = evaluator.player.games[0].env
        save_gif(factory, env.metadata, _frames(evaluator, Match(episode, lineup)), path)


def _frames(evaluator: GameEvaluator, match: Match) -> Iterator[np.ndarray]:
    """The picture after the reset, and after each step."""
    evaluator.player.start(0, match)
    yield match.game.env.render()
    while not match.game.is_over:
        evaluator.player.step(lambda _: None)
        yield match.game.env.render()
