"""Collecting a fixed number of steps of a game, with episodes that go on from batch to batch."""

from collections.abc import Sequence
from typing import TypeVar

from rllib_lite.agents.chunks import Chunk
from rllib_lite.agents.collectors import noise_key, share_of, training_episode
from rllib_lite.agents.episodes import Episode
from rllib_lite.agents.stand_ins import Others
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.multi_agent import CURRENT, POOL, RANDOM, MultiAgentConfig
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.multi_agent.columns import state_leaves
from rllib_lite.multi_agent.games.base import Game, Leaves
from rllib_lite.multi_agent.playing.batches import BatchMaker
from rllib_lite.multi_agent.playing.controllers import memory_size
from rllib_lite.multi_agent.playing.lineups import Lineup, LineupMaker, PolicyMapping
from rllib_lite.multi_agent.playing.open_episodes import OpenMatches
from rllib_lite.multi_agent.playing.player import GamePlayer
from rllib_lite.multi_agent.playing.recording import RecordedMatch, Segment
from rllib_lite.multi_agent.playing.results import Result, as_columns, result_of
from rllib_lite.multi_agent.policy_set import PolicySet
from rllib_lite.multi_agent.roster import Side

T = TypeVar("T")


class GameCollector:
    """The `Collector` of a run of several agents. Its batches hold only the learning side's steps.

    The run's environment i plays the episodes i, i + envs, i + 2 envs and so on, whichever
    collector holds it. An episode's opponent and side derive from its number and the run's seed.
    """

    def __init__(
        self,
        config: Config,
        settings: MultiAgentConfig,
        policies: PolicySet,
        factory: EnvFactory,
        rank: int,
    ) -> None:
        self._config = config
        self._settings = settings
        self._policies = policies
        self._success_return = factory.success_return
        self._first_ids = share_of(config.rollout.envs, config, rank)
        self._player: GamePlayer[RecordedMatch] = GamePlayer(factory, len(self._first_ids))
        spaces = self._player.spaces
        self._lineup_maker = LineupMaker(config, settings, spaces, factory.script_rules)
        self._batch_maker = BatchMaker(policies.trained)
        self._state_leaves = state_leaves(policies.trained[0])
        largest_memory = max(memory_size(member.policy) for member in policies.members)
        self._open_matches = OpenMatches(spaces, largest_memory)

        self._others: Others | None = None
        self._lineups: dict[tuple[object, ...], Lineup] = {}
        self._segments: list[Segment] = []
        self._results: list[Result] = []

    def restore(self, open_episodes: Batch | None) -> int:
        """Replay the saved episodes, or start the first ones. Returns how many had to restart."""
        restarted = 0
        for slot, first_id in enumerate(self._first_ids):
            if open_episodes is None:
                self._player.start(slot, self._match(first_id))
                continue
            number = int(open_episodes.rows["episode_id"][slot])
            match = self._match(number)
            self._player.start(slot, match)
            if not self._open_matches.restore(match, open_episodes[slot : slot + 1]):
                self._player.start(slot, self._match(number + self._config.rollout.envs))
                restarted += 1
        return restarted

    def collect(self, iteration: int, round: int, others: Others) -> Batch:
        """Play `rollout.steps` steps in each slot. `others.opponents` is the pool."""
        self._others = others
        self._lineup_maker.begin(noise_key(self._config, round), others)
        self._lineups = {}
        self._segments = []
        self._results = []
        for match in self._matches:  # As the weights have moved on, so has the pool.
            match.lineup = self._lineup(match.episode)

        for _ in range(self._config.rollout.steps):
            self._player.step(self._after)

        for match in self._matches:
            self._segments += match.take_segments()
        self._segments.sort(key=lambda segment: (segment.episode.env_index, segment.episode.id))
        version = self._config.rollout.policy_version(iteration)
        batch = self._batch_maker.batch_of(self._segments, version)
        self._segments = []
        return batch

    def finished(self, batch: Batch) -> Chunk:
        """The results of the episodes that have ended in the last `collect`."""
        return as_columns(self._results)

    def save(self) -> Batch:
        """The episodes that are still open, in the form that `restore` takes."""
        return self._open_matches.save(self._matches)

    def close(self) -> None:
        """Close the environments."""
        self._player.close()

    @property
    def _matches(self) -> list[RecordedMatch]:
        return [match for match in self._player.matches if match]

    def _after(self, ended: RecordedMatch) -> RecordedMatch:
        """Keep what a match has brought, and return the next one for its slot."""
        self._segments += ended.take_segments()
        self._results.append(result_of(ended, self._lineup_maker.roster, self._success_return))
        return self._match(ended.episode.id + self._config.rollout.envs)

    def _match(self, number: int) -> RecordedMatch:
        episode = training_episode(self._config, None, number, group=number)
        episode.env_index = number % self._config.rollout.envs
        log = self._open_matches.new_log()
        return RecordedMatch(episode, self._lineup(episode), self._global_state, log)

    def _lineup(self, episode: Episode) -> Lineup:
        """Who plays `episode`. Before the first `collect`, that says only which agents are ours."""
        roster = self._lineup_maker.roster
        opponent = self._drawn("opponent", episode, self._settings.opponents or (CURRENT,))
        side = None if opponent == CURRENT else self._drawn("seat", episode, roster.sides)
        if self._others is None:
            return Lineup({}, side.agents if side else tuple(roster.learning_agents))
        pool_entry = None
        if opponent == POOL and self._others.opponents:
            pool_entry = self._drawn("member", episode, list(self._others.opponents))
        key = (opponent, side, pool_entry)
        if key not in self._lineups:
            self._lineups[key] = self._new_lineup(opponent, side, pool_entry)
        return self._lineups[key]

    def _new_lineup(self, opponent: str, side: Side | None, pool_entry: str | None) -> Lineup:
        maker = self._lineup_maker
        our_policies = maker.mapping_of(self._policies)
        if side is None:
            return maker.together(our_policies)
        label = opponent if opponent in (POOL, RANDOM) else "fixed"
        return maker.against(our_policies, side, label, self._their_policies(opponent, pool_entry))

    def _their_policies(self, opponent: str, pool_entry: str | None) -> PolicyMapping:
        assert self._others is not None
        if opponent != POOL:
            return self._lineup_maker.mapping_named(opponent, "multi_agent.opponents")
        if pool_entry is None:  # In the first iteration there are no earlier weights.
            return self._lineup_maker.mapping_of(self._policies)
        return self._lineup_maker.mapping_of_reference(self._others.opponents[pool_entry])

    def _drawn(self, purpose: str, episode: Episode, options: Sequence[T]) -> T:
        return options[derive_seed(self._config.seed, purpose, episode.id) % len(options)]

    def _global_state(self, game: Game) -> Leaves:
        match self._policies.global_state:
            case "state":
                return game.state(self._state_leaves)
            case "observations":
                return game.all_observations()
        return []
