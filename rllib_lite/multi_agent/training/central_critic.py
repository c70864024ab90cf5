"""MAPPO (Yu et al., 2022): PPO whose values come from a critic that sees the whole game.

The critic reads the global state, the agent's own observation, and which of its policy's agents
that is. It is built as a `Policy` with a single action, of which only the value function matters.
It so gets the encoders, the standardised inputs and the fast paths of any other critic.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.backends import backend_for
from rllib_lite.algorithms.base import Experience
from rllib_lite.algorithms.learner import Learner, mean_terms
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.ppo import PPO, ClippedLoss
from rllib_lite.algorithms.samples import Steps
from rllib_lite.base.peers import Peers
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import PPOSettings
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import Key, nest
from rllib_lite.multi_agent.columns import FINAL_GLOBAL_STATE, GLOBAL_STATE, state_leaves
from rllib_lite.multi_agent.policy_set import NamedPolicy
from rllib_lite.policies.policy import Policy


def new_critic(
    config: Config, state_space: Space[Any], obs_space: Space[Any], agents: int, seed: int
) -> Policy:
    """A central critic for a policy that so many `agents` share. It is never recurrent."""
    inputs = spaces.Tuple([state_space, obs_space, spaces.Discrete(agents)])
    built_in = config.model.model_copy(update={"id": None, "kwargs": {}, "memory": None})
    critic_config = config.model_copy(update={"model": built_in})
    return Policy.for_run(critic_config, (inputs, spaces.Discrete(1)), seed, is_masked=False)


class CentralCritic:
    """Estimates and learns the values of one member's steps."""

    def __init__(
        self, config: Config, member: NamedPolicy, device: torch.device, peers: Peers
    ) -> None:
        assert member.critic is not None
        self._member = member
        self._network = member.critic
        self._backend = backend_for(self._network, config, device)
        self._learner = Learner(config, self._network, self._backend, device, peers)
        self._optimizer = FlatAdam(self._network)

    def begin(self, iteration: int) -> None:
        """Start an iteration."""
        self._learner.begin(iteration)

    def prepare(self, batch: Batch) -> Steps:
        """The critic's inputs and values for the steps of the member's `batch`."""
        inputs = self._inputs(batch)
        self._is_first = self._backend.lacks_statistics
        if self._is_first:  # As `Trainer` does for a policy.
            self._backend.observe(inputs)
        self._steps = self._learner.prepare(inputs)
        return self._steps

    def fit(self, targets: Tensor, weights: Tensor, loss: ClippedLoss, rules: Descent) -> float:
        """Fit the values of the prepared steps to `targets`. Returns the mean squared error."""
        steps = self._steps.with_columns(
            target=targets, weight=weights, advantage=torch.zeros_like(targets)
        )
        history = self._learner.descend(loss, steps, self._optimizer, rules)
        if not self._is_first:
            self._backend.observe(steps.batch)
        del self._steps
        return mean_terms(history)["value_loss"]

    def state_dict(self) -> dict[str, Tensor]:
        """The optimiser's state. The weights are saved with the policies'."""
        return self._optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the optimiser from an earlier `state_dict`."""
        self._optimizer.load_state_dict(state)

    def _inputs(self, batch: Batch) -> Batch:
        """`batch` as the critic's own policy would have collected it."""
        agents = batch.rows["agent_number"]
        steps = self._observations(batch.steps, GLOBAL_STATE, "obs", batch.per_step(agents))
        steps[("action",)] = torch.zeros_like(batch.steps["time"])
        steps[("log_prob",)] = torch.zeros_like(batch.steps["log_prob"])
        steps[("loss_mask",)] = batch.steps["loss_mask"]
        rows = self._observations(batch.rows, FINAL_GLOBAL_STATE, "final_obs", agents)
        rows[("episode_id",)] = batch.rows["group_id"]  # For the message about a NaN.
        rows[("seed",)] = batch.rows["seed"]
        inputs = Batch(nest(rows, len(batch)), nest(steps, batch.num_steps), batch.offsets)
        return inputs.to(batch.offsets.device)

    def _observations(self, fields: Any, state: str, obs: str, agents: Tensor) -> dict[Key, Tensor]:
        """The critic's observation under the name `obs`, from the `state` and `obs` in `fields`."""
        values = [fields[leaf.key(state)] for leaf in state_leaves(self._member)]
        values += [fields[leaf.key(obs)] for leaf in self._member.policy.tree.observed]
        values.append(agents)
        keys = [leaf.key(obs) for leaf in self._network.tree.leaves]
        return dict(zip(keys, values, strict=True))


class MAPPO(PPO):
    """PPO for a policy without a critic of its own, whose advantages come from `critic`."""

    def __init__(self, settings: PPOSettings, learner: Learner, critic: CentralCritic) -> None:
        super().__init__(settings, learner)
        self.critic = critic

    def update(self, experience: Experience, iteration: int) -> dict[str, float]:
        """Update the policy and the critic, each with its own optimiser."""
        self.critic.begin(iteration)
        return super().update(experience, iteration)

    def _prepare(self, batch: Batch) -> Steps:
        valued = self.critic.prepare(batch)
        steps = super()._prepare(batch)
        return replace(steps, values=valued.values, final_values=valued.final_values)

    def _descend(self, loss: ClippedLoss, steps: Steps, rules: Descent) -> list[dict[str, float]]:
        columns = dict(steps.samples.columns)
        targets = columns.pop("target")
        value_loss = self.critic.fit(targets, columns["weight"], loss, rules)
        policy_steps = replace(steps, samples=replace(steps.samples, columns=columns))
        history = super()._descend(loss, policy_steps, rules)
        for terms in history:
            terms["value_loss"] = value_loss
            terms["loss"] += loss.value_coef * value_loss
        return history
