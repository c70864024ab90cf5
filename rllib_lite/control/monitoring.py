"""The metrics and warnings that only a control run has."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Box

from rllib_lite.base.spaces import count_at_bounds
from rllib_lite.config import Config
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.envs.slots import CUT_OFF
from rllib_lite.fast_paths import choose_path
from rllib_lite.storage.records import (
    Metrics,
    MonitorState,
    Notices,
    RolloutStatistics,
    Trained,
)

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch
    from rllib_lite.policies.policy import Policy


class ControlMonitor:
    """The `Monitor` of a network from observations to actions."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._has_left_bounds = False

    def counts(self, policy: Policy, played: Batch) -> dict[str, float]:
        entries = 0
        at_bounds = 0
        for leaf in policy.action_tree.leaves:
            if isinstance(leaf.space, Box):
                actions = played.steps[leaf.key("action")].numpy()
                entries += actions.size
                at_bounds += count_at_bounds(actions, leaf.space)
        return {"continuous_entries": entries, "entries_at_bounds": at_bounds}

    def notices(self, policy: Policy, played: Batch) -> Notices:
        notices = {}
        failure = choose_path("acting", self._config, policy.config, policy.spaces).failure()
        if failure:
            notices["numba"] = f"Numba does not work here ({failure}), so the run is slower."
        if (cut_off := played.rows.get(("info", CUT_OFF), None)) is not None:
            notices["cut off"] = (
                f"{int(cut_off.nansum())} of a collector's {len(played)} episodes had not ended "
                f"after {LONGEST_EPISODE:,} steps, and were cut off there. env.max_episode_steps "
                "decides that."
            )
        for leaf in () if self._has_left_bounds else policy.tree.leaves:
            values = played.steps[leaf.key("obs")].numpy()
            # By the extremes, since comparing every pixel would take thrice the batch's memory.
            values = np.stack([values.min(0), values.max(0)]) if values.ndim > 2 else values
            if not leaf.is_choice and (outside := leaf.outside(values)).any():
                self._has_left_bounds = True
                notices["bounds"] = (
                    f"The environment's {leaf.name} holds {values[outside][0]:.6g}, beyond the "
                    f"bounds of {leaf.space}. Such values are used as they are."
                )
        return notices

    def check(self, statistics: RolloutStatistics, notices: Notices) -> None:
        """The player has refused anything unusable at the step where it came."""

    def metrics(self, statistics: RolloutStatistics) -> Metrics:
        entries = statistics.counts.get("continuous_entries")
        if not entries:
            return {}
        return {"at_bounds_share": statistics.counts["entries_at_bounds"] / entries}

    def review(
        self, state: MonitorState, statistics: RolloutStatistics, trained: Trained
    ) -> MonitorState:
        """A control run is diagnosed at its end, by `pipeline/verdict/diagnosis.py`."""
        return {}
