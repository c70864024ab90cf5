"""The `Agent` seam. An agent imports torch only in the methods that need it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import torch
    from gymnasium import Space

    from rllib_lite.agents.collectors import Collector
    from rllib_lite.agents.episodes import Episode
    from rllib_lite.algorithms.backend import Backend
    from rllib_lite.data.batch import Batch
    from rllib_lite.envs.factory import EnvFactory
    from rllib_lite.problems.table import Problem, ProblemTable
    from rllib_lite.storage.checkpoints import Blueprint, State
    from rllib_lite.storage.history import History
    from rllib_lite.storage.records import Metrics, Progress, Tally

PolicyT = TypeVar("PolicyT")
NextEpisode = Callable[["Episode"], "Episode | None"]
"""Given the episode that just ended, the one to take its lane, if any."""
Transcripts = Mapping[str, Mapping[str, Any]]
"""Rows of a batch that are worth reading, by what makes them so."""


@dataclass(frozen=True)
class Traits:
    """What a trial found out about the environment and the model."""

    observation_space: Space[Any] | None = None
    is_recurrent: bool = False


class Player(Protocol):
    """Plays an episode in each of its lanes, side by side."""

    episodes: list[Episode | None]

    def start(self, lane: int, episode: Episode | None) -> None: ...

    def play(
        self,
        next_episode: NextEpisode,
        rng: np.random.Generator | None,
        steps: int | None = None,
        policy_version: int = 0,
    ) -> Batch:
        """Play about `steps` steps, or until no lane has an episode. Without `rng`, be greedy."""

    def close(self) -> None: ...


class Agent(Protocol[PolicyT]):
    is_large: bool
    """Whether collecting, like learning, is worth a GPU or several threads."""
    step_name: str
    """What the steps that are learned from are called."""

    # In the flow's process, before anything slow starts.

    def try_out(self, factory: EnvFactory) -> Traits:
        """Refuse an environment or a model that breaks its contract."""

    def try_episode(self, factory: EnvFactory, problem: Problem | None) -> None: ...

    # On the workers.

    def new_policy(self, factory: EnvFactory, seed: int, start: State | None) -> PolicyT:
        """The first policy of a run, with the weights of `start` if that is given."""

    def stored_policy(self, state: State) -> PolicyT: ...

    def blueprint(self, policy: PolicyT) -> Blueprint: ...

    def backend(self, policy: PolicyT, device: torch.device) -> Backend: ...

    def player(self, policy: PolicyT, factory: EnvFactory, lanes: int) -> Player: ...

    def collector(
        self, policy: PolicyT, factory: EnvFactory, rank: int, problems: ProblemTable | None
    ) -> Collector: ...

    def tally(self, batch: Batch) -> dict[str, float]:
        """The fields of a `Tally` that are particular to this kind of agent."""

    # On what a run has done.

    def check(self, tally: Tally) -> None:
        """Refuse a collection that nothing can be learned from."""

    def metrics(self, tally: Tally) -> Metrics: ...

    def review(self, before: Progress, after: Progress, tally: Tally) -> Progress:
        """`after`, with what this agent keeps track of. Warns if the run has gone wrong."""

    def transcripts(self, history: History) -> Transcripts: ...

    def check_export(self, out: Path) -> None: ...

    def export(self, policy: PolicyT, ending: str, draft: Path) -> dict[str, object]:
        """Write `draft`, and return what the command is to say of it."""

    def film(self, state: State, factory: EnvFactory, episode: Episode, path: Path) -> None: ...
