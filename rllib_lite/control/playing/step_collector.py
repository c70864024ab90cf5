"""Collecting a fixed number of steps, with episodes that go on from one batch to the next."""

from rllib_lite.agents.chunks import Chunk
from rllib_lite.agents.collectors import noise_key, share_of, training_episode
from rllib_lite.agents.episodes import Episode, finished_episodes
from rllib_lite.agents.stand_ins import Others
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
    """The `Collector` of `rollout.mode: steps`, which plays a fixed number of steps in each slot.

    The run's environment i plays the episodes i, i + envs, i + 2 envs and so on, whichever
    collector holds it. `rank` decides which environments this collector holds.
    """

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
        """Replay the saved episodes, or start the first ones. Returns how many had to restart."""
        if open_episodes is None:
            for slot, episode_id in enumerate(self._first_ids):
                self.player.start(slot, self._episode(episode_id))
            return 0
        if self._pool:  # Episodes are not replayed in EnvPool.
            lost_slots = list(range(len(open_episodes)))
        else:
            lost_slots = restore_open_episodes(self.player, open_episodes, self._episode)
        for slot in lost_slots:
            next_id = int(open_episodes.rows["episode_id"][slot]) + self._config.rollout.envs
            self.player.start(slot, self._episode(next_id))
        return len(lost_slots)

    def collect(self, iteration: int, round: int, others: Others | None = None) -> Batch:
        """Play `rollout.steps` steps in each slot, with the exploration noise of this `round`."""
        rollout = self._config.rollout
        return self.player.play(
            lambda ended: self._episode(ended.id + rollout.envs),
            noise_key(self._config, round),
            rollout.steps,
            rollout.policy_version(iteration),
        )

    def save(self) -> Batch:
        """The episodes that are still open, in the form that `restore` takes."""
        return save_open_episodes(self.player)

    def finished(self, batch: Batch) -> Chunk:
        """The results of the episodes that end in `batch`."""
        return finished_episodes(batch)

    def close(self) -> None:
        """Close the environments."""
        self.player.close()

    def _episode(self, number: int) -> Episode:
        episode = training_episode(self._config, self._problems, number, group=number)
        episode.env_index = number % self._config.rollout.envs
        return episode
