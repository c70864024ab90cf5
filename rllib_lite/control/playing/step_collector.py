"""Collecting a fixed number of steps, with episodes that go on from one batch to the next."""

from rllib_lite.agents.collectors import noise_key, share_of, training_episode
from rllib_lite.agents.episodes import Episode
from rllib_lite.config import Config
from rllib_lite.control.playing.open_episodes import restore_open_episodes, save_open_episodes
from rllib_lite.control.playing.player import ControlPlayer
from rllib_lite.data.batch import Batch
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.native import make_slots
from rllib_lite.envs.pool import PoolSlots
from rllib_lite.fast_paths import Method
from rllib_lite.policies.policy import Policy
from rllib_lite.problems.table import ProblemTable


class StepCollector:
    """A fixed number of steps in each slot. Slot i plays episodes i, i + envs, i + 2 envs..."""

    def __init__(
        self,
        config: Config,
        policy: Policy,
        factory: EnvFactory,
        rank: int,
        problems: ProblemTable | None,
        method: Method,
    ) -> None:
        self._config = config
        self._problems = problems
        self._first_ids = share_of(config.rollout.envs, config, rank)
        count = len(self._first_ids)
        self._pool = PoolSlots(factory, count) if config.env.backend == "envpool" else None
        slots = self._pool or make_slots(factory, count, config.rollout.envs)
        self.player = ControlPlayer(policy, slots, method, factory.success_return)

    def restore(self, open_episodes: Batch | None) -> int:
        if open_episodes is None:
            for slot, number in enumerate(self._first_ids):
                self.player.start(slot, self._episode(number))
            return 0
        if self._pool:
            lost = list(range(len(open_episodes)))
        else:
            lost = restore_open_episodes(self.player, open_episodes, self._episode)
        for slot in lost:
            number = int(open_episodes.rows["episode_id"][slot]) + self._config.rollout.envs
            self.player.start(slot, self._episode(number))
        return len(lost)

    def collect(self, iteration: int, round: int) -> Batch:
        rollout = self._config.rollout
        return self.player.play(
            lambda ended: self._episode(ended.id + rollout.envs),
            noise_key(self._config, round),
            rollout.steps,
            rollout.policy_version(iteration),
        )

    def save(self) -> Batch:
        return save_open_episodes(self.player)

    def _episode(self, number: int) -> Episode:
        episode = training_episode(self._config, self._problems, number, group=number)
        episode.env_index = number % self._config.rollout.envs
        return episode
