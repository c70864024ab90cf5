"""Reinforcement learning as a durable pipeline."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from rllib_lite.config import load_config

if TYPE_CHECKING:
    from rllib_lite.agents.language.policy import LanguagePolicy
    from rllib_lite.policies.policy import Policy

__all__ = ["load_config", "load_policy"]


def load_policy(run_dir: str | os.PathLike[str], *, best: bool = False) -> Policy | LanguagePolicy:
    """The policy of a run's last checkpoint, or of its best-evaluated one.

    Needs neither Ray, Prefect nor the environment: `load_policy(run_dir).act(obs)`.
    """
    # Imported here so that `import rllib_lite` does not load torch.
    from rllib_lite.agents import agent_for
    from rllib_lite.storage.checkpoints import read_weights
    from rllib_lite.storage.history import History

    history = History.of(run_dir)
    state = read_weights(history.storage, history.checkpoint(best=best).state)
    return agent_for(history.config).stored_policy(state)
