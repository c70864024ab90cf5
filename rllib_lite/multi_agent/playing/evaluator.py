"""Scoring the policies of several agents: all together, or against fixed opponents.

In a competitive run, an evaluation's episode is one game against each opponent from each side, all
with the same seed. Its result is their mean, in which the luck of the side and the deal cancels.
"""

import dataclasses
from collections.abc import Iterable

from rllib_lite.agents.chunks import Chunk
from rllib_lite.agents.episodes import Episode
from rllib_lite.agents.stand_ins import Others, StandIn
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import MultiAgentConfig
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.multi_agent.playing.lineups import Lineup, LineupMaker
from rllib_lite.multi_agent.playing.match import Match
from rllib_lite.multi_agent.playing.player import GamePlayer
from rllib_lite.multi_agent.playing.results import Result, as_columns, mean_result, result_of
from rllib_lite.multi_agent.policy_set import Networks


class GameEvaluator:
    """The `Evaluator` of a run of several agents.

    Args:
        config: The run's settings.
        settings: Its section `multi_agent`.
        scored: The weights that are scored, or what plays in their place.
        factory: Makes the environments.
        slots: How many games are played side by side.
        limit: The number of steps after which a game is cut off, if not the usual one.
    """

    def __init__(
        self,
        config: Config,
        settings: MultiAgentConfig,
        scored: Networks | StandIn,
        factory: EnvFactory,
        slots: int,
        limit: int | None,
    ) -> None:
        self._scored = scored
        self._success_return = factory.success_return
        self._sampling_key = derive_seed(config.seed, "evaluation sampling")
        if not (limit or factory.has_time_limit):
            limit = LONGEST_EPISODE
        self.player: GamePlayer[Match] = GamePlayer(factory, slots, limit)
        self._lineup_maker = LineupMaker(config, settings, self.player.spaces, factory.script_rules)

    def play(self, episodes: Iterable[Episode], noise_key: int | None, others: Others) -> Chunk:
        """Play all `episodes`, against `others.opponents` if there are any."""
        lineups = self.lineups(noise_key, others)
        matches = [
            Match(dataclasses.replace(episode), lineup)
            for episode in episodes
            for lineup in lineups
        ]
        waiting = iter(matches)
        for slot in range(len(self.player.matches)):
            self.player.start(slot, next(waiting, None))
        while any(self.player.matches):
            self.player.step(lambda _: next(waiting, None))

        results_by_episode: dict[int, list[Result]] = {}
        for match in matches:
            result = result_of(match, self._lineup_maker.roster, self._success_return)
            results_by_episode.setdefault(match.episode.id, []).append(result)
        return as_columns([mean_result(results) for results in results_by_episode.values()])

    def lineups(self, noise_key: int | None, others: Others) -> list[Lineup]:
        """Who plays each game of an episode. Without a `noise_key`, our side acts greedily."""
        maker = self._lineup_maker
        maker.begin(noise_key or self._sampling_key, others)
        our_policies = maker.mapping_of(self._scored)
        if not others.opponents:
            return [maker.together(our_policies, is_greedy=noise_key is None)]
        lineups = []
        for name, reference in others.opponents.items():
            their_policies = maker.mapping_of_reference(reference)
            # Against weights both sides sample. Two greedy ones may play one game over and over,
            # and one greedy side would beat its own copy.
            is_greedy = noise_key is None and not reference.weights
            for side in maker.roster.sides:
                lineups.append(
                    maker.against(our_policies, side, name, their_policies, is_greedy=is_greedy)
                )
        return lineups

    def close(self) -> None:
        """Close the environments."""
        self.player.close()
