"""Training each policy of a `PolicySet` on its own rows of the batch, one after another."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from rllib_lite.agents.game_metrics import of_policy
from rllib_lite.algorithms.backends import backend_for
from rllib_lite.algorithms.base import Experience
from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.base.peers import Peers
from rllib_lite.config import Config
from rllib_lite.data.batch import Batch
from rllib_lite.errors import NonFiniteError
from rllib_lite.fast_paths import Method
from rllib_lite.multi_agent.columns import BatchLayout
from rllib_lite.multi_agent.policy_set import NamedPolicy, PolicySet
from rllib_lite.multi_agent.training.central_critic import MAPPO, CentralCritic
from rllib_lite.storage.checkpoints import section

_MOST_REPORTED = 32
"""With more policies than this, they get no metrics of their own."""


class PolicySetTrainer:
    """The `Training` of several agents. It has a `Trainer` for each policy that learns."""

    def __init__(
        self, config: Config, policies: PolicySet, device: torch.device, peers: Peers
    ) -> None:
        self.policy = policies
        self._layout = BatchLayout(policies.trained)
        self._trainers = [_trainer(config, member, device, peers) for member in policies.trained]
        self.algorithm_bytes = sum(trainer.algorithm_bytes for trainer in self._trainers)
        methods = {trainer.method for trainer in self._trainers}
        self.method = methods.pop() if len(methods) == 1 else Method.PLAIN
        threads = {trainer.threads for trainer in self._trainers}
        self.threads = threads.pop() if len(threads) == 1 else None

    def update(
        self, batch: Batch | None, iteration: int, stored: Experience | None = None
    ) -> dict[str, float]:
        """Update every policy that has rows in `batch`, and return the metrics."""
        assert batch is not None
        metrics_by_policy = {}
        for member, trainer in zip(self.policy.trained, self._trainers, strict=True):
            policy_batch = self._layout.batch_of(member, batch)
            if not policy_batch:
                continue
            try:
                metrics = trainer.update(policy_batch, iteration)
            except NonFiniteError as error:
                raise NonFiniteError(f"for the policy {member.name}, {error}") from None
            metrics_by_policy[member.name] = metrics | {"steps": policy_batch.num_steps}

        metrics = _combined(list(metrics_by_policy.values()))
        if 1 < len(self._trainers) <= _MOST_REPORTED:
            for name, policy_metrics in metrics_by_policy.items():
                metrics |= {of_policy(name, key): value for key, value in policy_metrics.items()}
        return metrics

    def state(self) -> dict[str, Tensor]:
        """All networks under `policy.`, and the state of the nth algorithm under `algorithm.n.`."""
        tensors = {f"policy.{name}": tensor for name, tensor in self.policy.state_dict().items()}
        for number, trainer in enumerate(self._trainers):
            for name, tensor in trainer.state().items():
                if not name.startswith("policy."):
                    tensors[f"algorithm.{number}.{name}"] = tensor
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the networks, and what `tensors` has of the algorithms, from a `state`."""
        self.policy.load_state_dict(section(tensors, "policy"))
        for number, trainer in enumerate(self._trainers):
            trainer.load_algorithm(section(tensors, f"algorithm.{number}"))


def _trainer(config: Config, member: NamedPolicy, device: torch.device, peers: Peers) -> Trainer:
    backend = backend_for(member.policy, config, device)
    algorithm = None
    if member.critic:
        algorithm = partial(MAPPO, critic=CentralCritic(config, member, device, peers))
    return Trainer(config, member.policy, backend, device, peers, algorithm)


def _combined(all_metrics: list[dict[str, float]]) -> dict[str, float]:
    """The sum of the policies' updates, and the mean of each other metric, weighted by steps."""
    combined = {}
    for name in dict.fromkeys(name for metrics in all_metrics for name in metrics):
        having = [metrics for metrics in all_metrics if name in metrics]
        steps = sum(metrics["steps"] for metrics in having)
        combined[name] = sum(metrics[name] * (metrics["steps"] / steps) for metrics in having)
    del combined["steps"]
    return combined | {"updates": sum(metrics["updates"] for metrics in all_metrics)}
