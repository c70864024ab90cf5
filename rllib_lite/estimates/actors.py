"""A trained policy, or a user's rule, as what acts in the model of a log."""

import numpy as np
import torch
from torch import Tensor

from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.spaces import Spaces, SpaceTree
from rllib_lite.control.playing.acting import PlainActor, Positions
from rllib_lite.control.rules import CheckedRule
from rllib_lite.data.batch import Batch
from rllib_lite.estimates.steps import FlatSpace
from rllib_lite.policies.policy import Policy
from rllib_lite.storage import Storage
from rllib_lite.storage.records import File


class PolicyActor:
    """The `Act` of `policy`. Without a `noise_key`, it takes the likeliest actions."""

    def __init__(self, policy: Policy, noise_key: int | None = None) -> None:
        self._policy = policy
        self._noise_key = noise_key
        self._observations = FlatSpace(policy.observation_space, "obs")
        self._actions = FlatSpace(policy.action_space, "action")
        self._actor: PlainActor | None = None

    def __call__(self, obs: Tensor, time: int) -> Tensor:
        """The action for each of `obs`."""
        count = len(obs)
        if time == 0 or not self._actor:
            positions = Positions(np.arange(count), np.zeros(count, int))
            initial_state = [part.numpy(force=True) for part in self._policy.initial_state()]
            state = [np.stack([part] * count) for part in initial_state]
            self._actor = PlainActor(self._policy, positions, state)
            self._actor.begin(self._noise_key)
        notes = np.empty((count, self._actor.width), np.float32)
        actions = self._actor.act(self._observations.leaves_of(obs), time, notes)
        return self._actions.rows([self._policy.distribution.for_env(actions)])


class RuleActor:
    """The `Act` of a user's `rule`, in the spaces of `policy`.

    With `clips`, its actions are clipped to their bounds, as an environment would get them.
    """

    def __init__(self, rule: Rule, policy: Policy, *, clips: bool) -> None:
        self._clips = clips
        self._rule = CheckedRule(rule, policy.tree, policy.action_space)
        self._observations = FlatSpace(policy.observation_space, "obs")
        self._actions = FlatSpace(policy.action_space, "action")

    def __call__(self, obs: Tensor, time: int) -> Tensor:
        """The action for each of `obs`."""
        leaves = self._observations.leaves_of(obs)
        rows = [self._rule.act([leaf[row] for leaf in leaves])[0] for row in range(len(obs))]
        actions = np.stack(rows)
        if self._clips:
            (action_leaf,) = self._actions.leaves
            actions = np.clip(actions, *action_leaf.bounds)
        return self._actions.rows([torch.from_numpy(actions)])


def try_rule_on_log(rule: Rule, spaces: Spaces, storage: Storage, log: File) -> None:
    """Call `rule` on the first observation in `log`, so that a mistake shows before training."""
    observation_space, action_space = spaces
    tree = SpaceTree(observation_space)
    steps = Batch.read(storage.fetch(log)).steps
    first_obs = [steps[leaf.key("obs")].numpy()[0] for leaf in tree.leaves]
    CheckedRule(rule, tree, action_space).act(first_obs)
