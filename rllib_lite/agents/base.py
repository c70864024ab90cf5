"""The `Agent` seam: the protocols that a kind of agent implements.

The flow's process holds an agent too, so it imports torch only in the methods that need it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    import torch
    from gymnasium import Space

    from rllib_lite.agents.episodes import Episode
    from rllib_lite.agents.feeds import Feed
    from rllib_lite.agents.stand_ins import Rule, StandIn
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.algorithms.learner import Learner
    from rllib_lite.base.spaces import Spaces
    from rllib_lite.data.batch import Batch
    from rllib_lite.envs.factory import EnvFactory
    from rllib_lite.fast_paths import ComputePath
    from rllib_lite.offline.columns import PolicyColumns
    from rllib_lite.problems.table import Problem, ProblemTable
    from rllib_lite.storage import Storage
    from rllib_lite.storage.checkpoints import State
    from rllib_lite.storage.records import (
        File,
        Metrics,
        MonitorState,
        Notices,
        RolloutStatistics,
        RunInputs,
        Trained,
    )
    from rllib_lite.storage.state_files import PolicySpec

PolicyT = TypeVar("PolicyT")
_PolicyT_contra = TypeVar("_PolicyT_contra", contravariant=True)
ADAPTER = "adapter"
PROGRAM_ENDINGS = (".onnx", ".pt2")
NextEpisode = Callable[["Episode"], "Episode | None"]
"""Given the episode that just ended, the one to take its slot, if any."""
Sizes = dict[str, int]
"""Bytes of memory, by the settings and values that decide them."""
WEIGHT_BYTES = 10 * 4
"""A weight has a gradient and two moments, and its checkpoint is made and read in memory."""


@dataclass(frozen=True)
class Traits:
    """What a trial found out about the environment and the model."""

    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    is_recurrent: bool = False


class Player(Protocol):
    """Plays an episode in each of its slots, side by side."""

    episodes: list[Episode | None]

    def start(self, slot: int, episode: Episode | None) -> None: ...

    def play(
        self,
        next_episode: NextEpisode,
        noise_key: int | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play about `steps` steps, or until no slot has an episode.

        A step's exploration noise derives from `noise_key`, its episode and its place in that.
        Without a key, the policy acts greedily.
        """

    def close(self) -> None: ...


class Collector(Protocol):
    @property
    def player(self) -> Player: ...

    def restore(self, open_episodes: Batch | None) -> int:
        """Go back to what `save` returned, or to the start. Returns how many had to restart."""

    def collect(self, iteration: int, round: int) -> Batch:
        """`round` counts all of the run's rounds of collection, from 0."""

    def save(self) -> Batch | None:
        """The episodes that are still open."""


class Checks(Protocol):
    """What the flow's process asks before anything slow starts. Only a user's model needs torch."""

    has_stand_ins: bool
    """Whether random actions and a user's rule can play in the policy's place."""

    def try_out(self, factory: EnvFactory) -> Traits:
        """Refuse an environment or a model that breaks its contract."""

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[object, None, None]:
        """Play the start of the first episode again and again, and yield what it showed."""

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory that the policy and its experience take."""

    def memory(self) -> Sizes:
        """An estimate of what a large model takes on its device. It may take seconds."""

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        """How acting and updates are going to be computed, by the name of the work."""

    def digests(self) -> dict[str, str]:
        """Of the user's files that the first weights come from, by setting."""

    def defaults(self, traits: Traits) -> dict[str, Any]:
        """By dotted key, the defaults that suit the model and, if known, the environment."""

    def settings_of(self, theirs: PolicySpec) -> dict[str, Any]:
        """By dotted key, the settings with which a run can start from these weights."""

    def check_start(self, theirs: PolicySpec, traits: Traits) -> None:
        """Refuse to start from weights that would mean something else in this run."""

    def playing_settings(self) -> dict[str, Any]:
        """As JSON, the agent's own settings that decide what given weights score."""

    def check_rival(self, theirs: PolicySpec, traits: Traits) -> None:
        """Refuse another run's weights that cannot play this run's episodes."""

    def code_named_in(self, theirs: PolicySpec) -> list[str]:
        """The user's code that another run's weights play with, each as module:name."""

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        """Refuse a user's rule that cannot play this run's episodes."""

    def check_export(self, out: Path, adapter: bool) -> None: ...


class Policies(Protocol[PolicyT]):
    """Making, loading, playing and exporting this kind of policy."""

    def warm_up(self, learns: bool) -> None:
        """Load what a collector or a learner is going to need, while the others start too."""

    def new_policy(
        self, factory: EnvFactory, seed: int, start: State | None, inputs: RunInputs, device: str
    ) -> PolicyT:
        """The first policy of a run with these `inputs`, with the weights of `start` if given."""

    def stored_policy(self, state: State, device: str = "cpu") -> PolicyT:
        """It is on the CPU, in a form that suits `device`."""

    def playing_policy(self, state: State, device: str) -> PolicyT:
        """The same, or as much of it as a collector needs."""

    def spec(self, policy: PolicyT) -> PolicySpec: ...

    def backend(self, policy: PolicyT, device: torch.device) -> Backend: ...

    def player(
        self,
        policy: PolicyT,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
    ) -> Player:
        """A player of whole episodes, which all end: after `limit` steps, if that is given."""

    def collector(
        self, policy: PolicyT, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector: ...

    def decoder(self, spec: PolicySpec) -> Callable[[list[int]], str] | None:
        """What turns the actions of a stored row into text, if they are tokens."""

    def export(self, policy: PolicyT, form: str, draft: Path) -> dict[str, object]:
        """`form` is `ADAPTER` or an ending. Returns what the command is to say of `draft`."""

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None: ...


class Monitor(Protocol[_PolicyT_contra]):
    """What is particular to this kind of agent in a run's metrics and warnings."""

    def counts(self, policy: _PolicyT_contra, played: Batch) -> dict[str, float]:
        """On a collector: sums over `played`, which still has the episodes without a score."""

    def notices(self, policy: _PolicyT_contra, played: Batch) -> Notices:
        """On a collector: what the user should be warned of in `played`."""

    def check(self, statistics: RolloutStatistics, notices: Notices) -> None:
        """Refuse a collection that nothing can be learned from, so that it is tried again."""

    def metrics(self, statistics: RolloutStatistics) -> Metrics:
        """This kind's entries in an iteration's line of metrics."""

    def review(
        self, state: MonitorState, statistics: RolloutStatistics, trained: Trained
    ) -> MonitorState:
        """Warn, or raise, if the run has gone wrong. Returns the state for the next iteration."""


class OfflineData(Protocol):
    """How this kind of agent reads `offline.data`: as logged steps, or as conversations."""

    def environment(
        self, factory: EnvFactory, spaces: Spaces | None, columns: PolicyColumns
    ) -> EnvFactory:
        """What stands for the environment of a run that has none.

        `spaces` are those of a run that has begun, and `columns` those that its policy takes.
        """

    def store(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Check the data and copy it into the run. Returns the files, and the columns it read."""

    def feed(self, storage: Storage, learner: Learner[Any]) -> Feed:
        """On a learner: what gives each update its data from those files."""


@dataclass(frozen=True)
class Agent(Generic[PolicyT]):
    """A kind of policy, as the parts that the rest of the package needs of it."""

    checks: Checks
    policies: Policies[PolicyT]
    monitor: Monitor[PolicyT]
    offline_data: OfflineData
    is_large: bool
    """Whether collecting, like learning, is worth a GPU or several threads."""
    step_name: str
    """What messages call the steps that are learned from."""
