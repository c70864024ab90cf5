"""The metrics and warnings that only a run of several agents has.

The returns of its agents are not here, but among an episode's `info`: see `playing/results.py`.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from rllib_lite.config import Config
from rllib_lite.control.monitoring import ControlMonitor
from rllib_lite.storage.records import Metrics, MonitorState, Notices, RolloutStatistics, Trained

if TYPE_CHECKING:
    from collections.abc import Iterator

    from rllib_lite.data.batch import Batch
    from rllib_lite.multi_agent.policy_set import PolicySet
    from rllib_lite.policies.policy import Policy


class MultiAgentMonitor:
    """The `Monitor` of several agents, which watches each policy as that of a single agent."""

    def __init__(self, config: Config) -> None:
        self._control = ControlMonitor(config)

    def counts(self, policy: PolicySet, played: Batch) -> dict[str, float]:
        """The sums of the policies' counts."""
        counts: Counter[str] = Counter()
        for network, policy_batch in _batches_by_policy(policy, played):
            counts.update(self._control.counts(network, policy_batch))
        return dict(counts)

    def notices(self, policy: PolicySet, played: Batch) -> Notices:
        """The warnings about any of the policies."""
        notices: Notices = {}
        for network, policy_batch in _batches_by_policy(policy, played):
            notices |= self._control.notices(network, policy_batch)
        return notices

    def check(self, statistics: RolloutStatistics, notices: Notices) -> None:
        """Refuse nothing, since the game has refused anything unusable as soon as it came."""

    def metrics(self, statistics: RolloutStatistics) -> Metrics:
        """The metrics that a single agent has, taken over all policies."""
        return self._control.metrics(statistics)

    def review(
        self, state: MonitorState, statistics: RolloutStatistics, trained: Trained
    ) -> MonitorState:
        """Do nothing: `pipeline/verdict/diagnosis.py` diagnoses the run at its end."""
        return {}


def _batches_by_policy(policies: PolicySet, played: Batch) -> Iterator[tuple[Policy, Batch]]:
    from rllib_lite.multi_agent.columns import BatchLayout  # Imports torch.

    layout = BatchLayout(policies.trained)
    for member in policies.trained:
        policy_batch = layout.batch_of(member, played)
        if policy_batch:
            yield member.policy, policy_batch
