"""Users' algorithms, right and wrong."""

import collections
import copy
import random

import numpy as np
import torch
from a2c import A2C
from torch import nn

from rllib_lite.algorithms.off_policy.dqn import DQN
from rllib_lite.algorithms.off_policy.sac import SAC
from rllib_lite.algorithms.ppo import PPO


class Hoarder(A2C):
    """Every kind of state, and every source of randomness, enters its weights."""

    def __init__(self, settings, learner):
        super().__init__(settings, learner)
        self.policy = learner.policy
        self.target = copy.deepcopy(learner.policy)
        self.nets = {"pair": [nn.Linear(2, 1), nn.Linear(2, 1)]}
        self.temperature = nn.Parameter(torch.ones(()))
        own = [self.temperature, *(p for net in self.nets["pair"] for p in net.parameters())]
        self.other = torch.optim.Adam(own, 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8)
        self.count, self.recent, self.table = 0, collections.deque(maxlen=2), np.zeros(2)

    def update(self, experience, iteration):
        self.other.zero_grad()
        sum(self.temperature * net(torch.randn(2)).sum() for net in self.nets["pair"]).backward()
        self.other.step()
        self.count += 1
        self.recent.append(np.float32(random.random()))
        self.table += np.random.random(2)
        self.late = getattr(self, "late", 0) + torch.rand(1)
        lagging = self.target.model.actor[0].bias.detach()
        parts = self.temperature, self.count, *self.recent, *self.table, self.late, lagging.sum()
        self.scale = sum(part if isinstance(part, int) else part.item() for part in parts)
        lagging += self.policy.model.actor[0].bias.detach()
        metrics = super().update(experience, iteration)
        self.schedule.step()
        return metrics | {"scale": torch.tensor(self.scale)}

    def loss(self, prediction, columns):
        return super().loss(prediction, {**columns, "gain": columns["gain"] + self.scale})


class Wrong(A2C):
    """Breaks the contract in the way that `how` names."""

    class Settings(A2C.Settings):
        how: str

    def update(self, experience, iteration):
        metrics = super().update(experience, iteration)
        match self.settings.how:
            case "generator":
                self.rng = np.random.default_rng()
            case "late":
                self.net = nn.Linear(1, 1)
            case "raises":
                return {}["missing"]
            case "diverges":
                self.learner.policy.model.actor[0].bias.data += torch.inf
            case "apart":
                self.learner.policy.model.actor[0].bias.data += torch.rand(1)
            case "column":
                self.learner.prepare(experience.latest()).with_columns(gain=torch.ones(3))
        wrong = {"none": None, "vector": {"x": torch.ones(2)}, "taken": {"steps": 1}}
        return wrong.get(self.settings.how, metrics)

    def loss(self, prediction, columns):
        terms = super().loss(prediction, columns)
        return {"loss": terms["loss"].mean()} if self.settings.how == "mean" else terms


class MarkedSAC(SAC):
    def _step(self, steps):
        return super()._step(steps) | {"mark": torch.ones(())}


class MarkedDQN(DQN):
    def _step(self, steps, rate):
        return super()._step(steps, rate) | {"mark": torch.ones(())}


class TorchAdam(PPO):
    """One step of torch's own Adam on each batch, whose state exists only after the first."""

    def __init__(self, settings, learner):
        self.settings = settings
        self.learner = learner
        self.optimizer = torch.optim.Adam(learner.policy.parameters(), 1e-3, eps=1e-5)

    def update(self, experience, iteration):
        steps = self.learner.prepare(experience.latest())
        for minibatch in self.learner.minibatches(steps):
            metrics = self.learner.backward(self.loss, minibatch, self.optimizer)
            self.optimizer.step()
        return metrics

    def loss(self, prediction, columns):
        return {"loss": -prediction.log_probs}
