"""The metrics and warnings that only a control run has.

Collectors call `counts` and `notices` on each batch that they play. The other methods get the
statistics of all collectors together.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Box

from rllib_lite.base.spaces import count_at_bounds
from rllib_lite.config import Config
from rllib_lite.config.sections.rollout import LONGEST_EPISODE
from rllib_lite.envs.slots import CUT_OFF
from rllib_lite.fast_paths import choose_path
from rllib_lite.storage.records import Metrics, MonitorState, Notices, RolloutStatistics, Trained

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch
    from rllib_lite.policies.policy import Policy


class ControlMonitor:
    """The `Monitor` of a control run. The protocol in `agents/base.py` explains the arguments."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._has_left_bounds = False

    def counts(self, policy: Policy, played: Batch) -> dict[str, float]:
        """How many entries the continuous actions have, and how many of those are at a bound."""
        entries = 0
        at_bounds = 0
        for leaf in policy.action_tree.leaves:
            if isinstance(leaf.space, Box):
                actions = played.steps[leaf.key("action")].numpy()
                entries += actions.size
                at_bounds += count_at_bounds(actions, leaf.space)
        return {"continuous_entries": entries, "entries_at_bounds": at_bounds}

    def notices(self, policy: Policy, played: Batch) -> Notices:
        """Warn if Numba fails, if episodes were cut off, or if observations leave their bounds."""
        notices = {}
        failure = choose_path("acting", self._config, policy.config, policy.spaces).failure()
        if failure:
            notices["numba"] = f"Numba does not work here ({failure}), so the run is slower."
        cut_off = played.rows.get(("info", CUT_OFF), None)
        if cut_off is not None:
            notices["cut off"] = (
                f"{int(cut_off.nansum())} of a collector's {len(played)} episodes had not ended "
                f"after {LONGEST_EPISODE:,} steps, and were cut off there. env.max_episode_steps "
                "decides that."
            )
        if not self._has_left_bounds:  # One warning is enough, and looking takes time.
            bounds_notice = _bounds_notice(policy, played)
            if bounds_notice:
                self._has_left_bounds = True
                notices["bounds"] = bounds_notice
        return notices

    def check(self, statistics: RolloutStatistics, notices: Notices) -> None:
        """Refuse nothing, since the player has refused anything unusable as soon as it came."""

    def metrics(self, statistics: RolloutStatistics) -> Metrics:
        """The share of continuous actions' entries that were at a bound, if there are any."""
        entries = statistics.counts.get("continuous_entries")
        if not entries:
            return {}
        return {"at_bounds_share": statistics.counts["entries_at_bounds"] / entries}

    def review(
        self, state: MonitorState, statistics: RolloutStatistics, trained: Trained
    ) -> MonitorState:
        """Do nothing: `pipeline/verdict/diagnosis.py` diagnoses a control run at its end."""
        return {}


def _bounds_notice(policy: Policy, played: Batch) -> str | None:
    """A warning about the last leaf of the observations that leaves its bounds, if any does."""
    notice = None
    for leaf in policy.tree.leaves:
        if leaf.is_choice:
            continue
        values = played.steps[leaf.key("obs")].numpy()
        if values.ndim > 2:
            # Only the extremes, since comparing every pixel would take thrice the batch's memory.
            values = np.stack([values.min(0), values.max(0)])
        outside = leaf.outside(values)
        if outside.any():
            notice = (
                f"The environment's {leaf.name} holds {values[outside][0]:.6g}, beyond the "
                f"bounds of {leaf.space}. Such values are used as they are."
            )
    return notice
