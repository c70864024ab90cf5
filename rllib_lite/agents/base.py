"""The `Agent` seam: the protocols that a kind of agent implements.

An agent is all that depends on the kind of policy: a network from observations to actions
(`control`), a set of those (`multi_agent`), or a language model (`language`). `Agent`, at the end
of this file, holds its four parts. The flow's process holds an agent too, so only the methods that
need torch import it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from rllib_lite.errors import InputError

if TYPE_CHECKING:
    import torch
    from gymnasium import Space

    from rllib_lite.agents.chunks import Chunk
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.agents.feeds import Feed
    from rllib_lite.agents.memory_plan import MemoryPlan
    from rllib_lite.agents.stand_ins import Others, Rule, StandIn
    from rllib_lite.algorithms.learner import Learner
    from rllib_lite.algorithms.trainer import Training
    from rllib_lite.base.peers import Peers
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
"""The form of export that is a language model's adapter alone."""
PROGRAM_ENDINGS = (".onnx", ".pt2")
"""The forms of export of a control policy: ONNX, and `torch.export`."""
NextEpisode = Callable[["Episode"], "Episode | None"]
"""Given the episode that just ended, the one to take its slot, if any."""
Sizes = dict[str, int]
"""Bytes of memory, by the settings and values that decide them."""
WEIGHT_BYTES = 10 * 4
"""The memory that training needs for one weight: ten copies in float32.

A weight has a gradient and two moments, and its checkpoint is made and read in memory.
"""


@dataclass(frozen=True)
class Traits:
    """What a trial found out. The spaces are None if it did not, as for a language model."""

    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    is_recurrent: bool = False

    @classmethod
    def of_env(cls, factory: EnvFactory) -> Traits:
        """The spaces of a new Gymnasium environment, as far as it has any."""
        with contextlib.closing(factory.make()) as env:
            return cls(getattr(env, "observation_space", None), getattr(env, "action_space", None))


@dataclass(frozen=True)
class StepCost:
    """What one step of the environment took in a trial, with its share of a reset."""

    seconds: float
    cpu_seconds: float
    """The part of `seconds` in which the environment computed, and did not wait."""
    episode_steps: int
    """A guess at the length of an episode."""


@dataclass(frozen=True)
class TrialEpisode:
    """The start of an episode that a trial has played."""

    shown: object
    """What the environment returned, in a form that can be compared."""
    step_cost: StepCost | None = None
    """The estimate from this episode and the earlier ones. None if no step was taken."""


class Player(Protocol):
    """Plays one episode in each of its environment slots, side by side."""

    episodes: list[Episode | None]
    """The episode in each slot, or None for a slot that is idle."""

    def start(self, slot: int, episode: Episode | None) -> None:
        """Put `episode` into the slot with the index `slot`. With None, the slot is idle."""

    def play(
        self,
        next_episode: NextEpisode,
        noise_key: int | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play until no slot has an episode, or for about `steps` steps.

        Args:
            next_episode: Given an episode that has ended, the one to take its slot, if any.
            noise_key: A step's exploration noise derives from this key, its episode and its place
                in that. Without a key, the policy acts greedily.
            steps: When to return, even if episodes are still open. The next call continues them.
            policy_version: The version of the weights, which each row of the batch records.
        """

    def close(self) -> None:
        """Close the environments."""


class Evaluator(Protocol):
    """Scores a policy on given episodes, which are all sure to end."""

    def play(self, episodes: Iterable[Episode], noise_key: int | None, others: Others) -> Chunk:
        """Play all `episodes`, and return their results in the order of their ids.

        Without a `noise_key`, the policy acts greedily. `finished_episodes` lists the columns.
        """

    def close(self) -> None:
        """Close the environments."""


class Collector(Protocol):
    """Collects one worker's share of the training data, in environments of its own."""

    def restore(self, open_episodes: Batch | None) -> int:
        """Go back to the `open_episodes` that `save` returned, or with None to the run's start.

        Returns how many episodes could not be brought back, and were replaced by new ones.
        """

    def collect(self, iteration: int, round: int, others: Others) -> Batch:
        """Play this worker's share of one round of collection.

        Args:
            iteration: The iteration that is to train on the batch, from 1.
            round: Counts all of the run's rounds of collection, from 0. An iteration has several
                if its filter keeps too little of the first.
            others: The opponents of self-play, if the run has any.
        """

    def finished(self, batch: Batch) -> Chunk:
        """The results of the episodes that have ended in `batch`, the last to be collected."""

    def save(self) -> Batch | None:
        """The episodes that are still open, or None if this collector never leaves any."""

    def close(self) -> None:
        """Close the environments."""


class Checks(Protocol):
    """What the flow's process asks before anything slow starts. Only a user's model needs torch.

    `traits` is always what `try_out` returned. `spec` is the policy spec of another run's
    weights: the JSON that is stored with them, and says what policy they belong to.
    """

    has_stand_ins: bool
    """Whether random actions and a user's rule can play in the policy's place."""

    def look_at(self, factory: EnvFactory) -> Traits:
        """What `check_start` needs to know of the environment that `factory` makes."""

    def try_out(self, factory: EnvFactory) -> Traits:
        """Refuse the model, or the environment that `factory` makes, if it breaks its contract."""

    def trial_episodes(
        self, factory: EnvFactory, problems: ProblemTable | None
    ) -> Generator[TrialEpisode, None, None]:
        """Play the start of the first episode again and again, and yield what it showed.

        Args:
            factory: Makes the environment.
            problems: The run's data set, if it has one. Its first problem is played.
        """

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory that the policy and its experience take."""

    def memory(self) -> MemoryPlan | None:
        """An estimate of what a large model takes on each device. It may take seconds."""

    def compute_paths(self, traits: Traits) -> dict[str, ComputePath]:
        """How acting and updates are going to be computed, by the name of the work."""

    def plays_alike_on_any_collectors(self, traits: Traits) -> bool:
        """Whether a batch is the same to the last bit, however many collectors share it."""

    def digests(self) -> dict[str, str]:
        """The digests of the user's files that the first weights come from, by setting."""

    def defaults(self, traits: Traits) -> dict[str, Any]:
        """By dotted key, the defaults that suit the model and, if known, the environment."""

    def starting_settings(self, spec: PolicySpec) -> dict[str, Any]:
        """By dotted key, the settings with which a run can start from the weights of `spec`."""

    def check_start(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse to start from the weights of `spec`, if they would mean something else here."""

    def playing_settings(self) -> dict[str, Any]:
        """As JSON, the settings of this kind of agent that decide what given weights score."""

    def check_rival(self, spec: PolicySpec, traits: Traits) -> None:
        """Refuse the weights of `spec` as a baseline, if they cannot play this run's episodes."""

    def code_named_in(self, spec: PolicySpec) -> list[str]:
        """The user's code that the weights of `spec` play with, each as module:name."""

    def try_rule(self, rule: Rule, factory: EnvFactory, problem: Problem | None) -> None:
        """Refuse a user's rule that cannot play this run's episodes.

        Args:
            rule: The function that `evaluation.baseline` names.
            factory: Makes the environment that evaluation uses.
            problem: A problem to reset that with, if the run has a data set.
        """

    def export_example(self) -> str:
        """A name to which this kind of policy can be exported, for a command that we suggest."""

    def check_export(self, out: Path, adapter: bool) -> None:
        """Refuse an export that this kind of policy cannot make.

        Args:
            out: Where the user wants the export.
            adapter: Whether the user asked for a language model's adapter alone.
        """


class Policies(Protocol[PolicyT]):
    """Making, loading, playing and exporting this kind of policy."""

    def warm_up(self, learns: bool) -> None:
        """Load what this worker is going to need, while the other workers start too.

        `learns` is true on a learner, and false on a collector.
        """

    def new_policy(
        self,
        factory: EnvFactory,
        seed: int,
        start: State | None,
        inputs: RunInputs,
        device: str,
        peers: Peers | None = None,
    ) -> PolicyT:
        """The first policy of a run.

        Args:
            factory: Makes the environment that the policy is for.
            seed: The seed of the first weights.
            start: Another run's weights to start from, if any.
            inputs: What the run depends on beside its config, such as its data.
            device: The kind of device that is going to train the policy.
            peers: The learners that train it. If they shard it, this one gets only its own part,
                on `device`. Any other policy is made on the CPU.
        """

    def stored_policy(
        self, state: State, device: str = "cpu", peers: Peers | None = None
    ) -> PolicyT:
        """The policy whose spec and weights `state` holds, made as by `new_policy`."""

    def playing_policy(self, state: State, device: str, rank: int) -> PolicyT:
        """As much of the policy in `state` as the collector `rank` needs to act on `device`."""

    def users_policy(self, state: State, name: str | None) -> Any:
        """What `load_policy` gives for `state`. `name` chooses among several trained policies."""

    def spec(self, policy: PolicyT) -> PolicySpec:
        """The policy spec: the JSON that is stored with the weights, to build `policy` again."""

    def trainer(self, policy: PolicyT, device: torch.device, peers: Peers) -> Training:
        """What makes the updates of `policy`, which is on `device`, among its `peers`."""

    def evaluator(
        self,
        policy: PolicyT,
        factory: EnvFactory,
        slots: int,
        limit: int | None = None,
        stand_in: StandIn | None = None,
        training_problems: int = 0,
    ) -> Evaluator:
        """What plays the episodes of an evaluation.

        Args:
            policy: The policy that acts.
            factory: Makes the environments.
            slots: How many episodes are played side by side.
            limit: The number of steps after which an episode is cut off, if any.
            stand_in: Random actions or a user's rule, to act in the policy's place.
            training_problems: How many problems the run trains on, if it has a data set.
        """

    def collector(
        self, policy: PolicyT, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector:
        """The collector of one worker.

        Args:
            policy: The policy that acts.
            factory: Makes the environments.
            rank: The worker's number from 0, which decides its share of the episodes.
            problems: The data set that episodes take their problems from, if the run has one.
        """

    def decoder(self, spec: PolicySpec) -> Callable[[list[int]], str] | None:
        """What turns the stored actions of the policy `spec` into text, if they are tokens."""

    def export(
        self, state: State, form: str, draft: Path, name: str | None = None
    ) -> dict[str, object]:
        """Write a policy for use without this package. Returns what the command is to report.

        Args:
            state: The spec and the weights of the policy.
            form: `ADAPTER`, or the ending of the path that the user gave, such as .onnx.
            draft: Where to write. The caller then moves that to the user's path.
            name: Which policy to write, if the run has trained several.
        """

    def film(self, others: Others, factory: EnvFactory, episode: Episode, path: Path) -> None:
        """Save a video of one episode.

        Args:
            others: Its `own_weights` are those that play.
            factory: Makes the environment.
            episode: The seed and the problem to play.
            path: Where to write the video.
        """


class Monitor(Protocol[_PolicyT_contra]):
    """What is particular to this kind of agent in a run's metrics and warnings.

    `played` is the batch that a collector has just played with `policy`. `statistics` and
    `notices` sum up all collectors' batches, and include what `counts` and `notices` returned.
    """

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
        """After an update: warn, or raise, if the run has gone wrong.

        Args:
            state: What this method returned in the previous iteration.
            statistics: The statistics of this iteration's rollouts.
            trained: The record of this iteration's update, with its metrics.

        Returns:
            The state for the next iteration.
        """


class OfflineData(Protocol):
    """How this kind of agent reads `offline.data`: as logged steps, or as conversations."""

    def environment(
        self, factory: EnvFactory, spaces: Spaces | None, columns: PolicyColumns
    ) -> EnvFactory:
        """What stands for the environment of a run that has none.

        Args:
            factory: The run's factory, on which the result is based.
            spaces: The policy's spaces, if the run has begun.
            columns: The columns of a table that the policy takes, if those are known already.
        """

    def store(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Check the data and copy it into the run. Returns the files, and the columns it read.

        Args:
            storage: The run's directory.
            spaces: The spaces that the data must fit, if the trial found any.
            columns: The columns of a table that the policy takes, if those are known already.
        """

    def feed(self, storage: Storage, learner: Learner[Any]) -> Feed:
        """On a learner: what gives each update of `learner` its data, from files in `storage`."""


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
    pool_size: int = 0
    """How many earlier weights a run keeps as opponents. 0 unless it is competitive."""


def refuse_policy_name(name: str | None) -> None:
    """Refuse a policy's `name` for a run of a single agent, whose policy has none."""
    if name is not None:
        raise InputError(f"this run has a single agent, and so no policy {name}; leave that out")
