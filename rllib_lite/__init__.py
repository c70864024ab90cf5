"""Reinforcement learning as a durable pipeline.

`load_config` reads a recipe or a YAML file, `rllib_lite.flows.train` trains it, and `load_policy`
loads the result.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from rllib_lite.config import load_config

if TYPE_CHECKING:
    from rllib_lite.language.policy import LanguagePolicy
    from rllib_lite.policies.policy import Policy

__all__ = ["load_config", "load_policy"]


def load_policy(
    run_dir: str | os.PathLike[str],
    policy: str | None = None,
    *,
    best: bool = False,
    checkpoint: str | int | None = None,
) -> Policy | LanguagePolicy:
    """Load the policy of a run. Its `act(obs)` needs neither Ray, Prefect nor the environment.

    Args:
        run_dir: The run directory.
        policy: The name of the policy, if the run has trained several.
        best: Short for `checkpoint="best"`.
        checkpoint: "first", "best", "last" or an iteration. By default the last.
    """
    # Imported here so that `import rllib_lite` does not load torch.
    from rllib_lite.storage.checkpoints import read_weights
    from rllib_lite.storage.history import History
    from rllib_lite.storage.retention.pins import checkpoint_choice
    from rllib_lite.workers.agents import agent_for

    history = History.of(run_dir)
    weights = history.checkpoint(checkpoint_choice(checkpoint, best)).weights
    state = read_weights(history.storage, weights)
    return agent_for(history.config).policies.users_policy(state, policy)
