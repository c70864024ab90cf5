"""The fastest way on a CPU for SAC and DQN: many whole updates in one call of `kernels`."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from rllib_lite.algorithms.backends.stacks import Stacks
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import Transitions
from rllib_lite.algorithms.optimizer import BETAS, EPSILON, FlatAdam
from rllib_lite.config.algorithms import DQNSettings, SACSettings
from rllib_lite.kernels.crew import COUNTERS
from rllib_lite.kernels.layout import LINE, TILE, aligned
from rllib_lite.kernels.stored import Drawn, Net

Updates = Callable[[Iterable[Transitions]], dict[str, float]]
"""Takes `StoredSteps.draws`, and returns the metrics."""
_MOST_SLABS = 4
"""It decides the order of sums, and so the bits of a result."""


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_SLABS - 1, "kernel")


class _Crew:
    """What SAC's and DQN's calls share."""

    def __init__(self, learner: Learner, size: int, terms: Sequence[str]) -> None:
        self._policy, self._size, self._terms = learner.control, size, terms
        self._slabs = min(math.ceil(size / TILE), _MOST_SLABS)
        self._gradients: dict[Stacks, np.ndarray] = {}
        self.threads = min(learner.threads, self._slabs)

    def net(self, stacks: Stacks, target: Stacks | None = None) -> Net:
        if stacks not in self._gradients:
            room = aligned(self._slabs * stacks.layout.size)
            self._gradients[stacks] = room.reshape(self._slabs, -1)
        followed = target.weights if target else stacks.weights[:0]
        rest = stacks.means, stacks.squares, self._gradients[stacks], stacks.optimizer.steps_taken
        return Net(stacks.layout.layers, stacks.is_tanh, stacks.weights, followed, *rest)

    def run(
        self,
        draws: Iterable[Transitions],
        call: Callable[[Drawn, Transitions], Callable[[Any], None]],
        rooms: Sequence[Any],
        optimizers: Sequence[FlatAdam],
    ) -> dict[str, float]:
        """`call` gives the kernel for a draw, which each thread then calls with its own room."""
        sums, updates, policy = np.zeros(len(self._terms)), 0, self._policy
        for steps in draws:
            count = len(steps.reward) // self._size
            obs = (policy.model.encoder(policy.tree.unflatten(own)) for own in steps[:2])
            arrays: list[Any] = [*map(np.ascontiguousarray, (*obs, *steps[3:]))]
            arrays += np.zeros((count, self._slabs, len(sums))), np.zeros(COUNTERS, int)
            drawn = Drawn(*arrays)
            kernel = call(drawn, steps)
            for room in rooms[1:]:  # One that comes late finds nothing left to do.
                _helpers().submit(kernel, room)
            kernel(rooms[0])
            for optimizer in optimizers:
                optimizer.steps_taken += count
            sums, updates = sums + drawn.sums.sum((0, 1)), updates + count
        means = dict(zip(self._terms, (sums / updates).tolist(), strict=True)) if updates else {}
        return means | {"updates": updates}


def sac_at_once(
    settings: SACSettings,
    learner: Learner,
    networks: Sequence[Stacks],
    temperature: FlatAdam,
    wanted: float,
) -> Updates:
    """`networks` are the actor, the critics and their targets. `wanted` is the target entropy."""
    from rllib_lite.kernels import sac

    (actor, critics, targets), crew = networks, _Crew(learner, settings.minibatch_size, sac.TERMS)
    log, mean, square = (own.numpy() for own in temperature.vectors)
    heat, rules = (log, np.zeros_like(log), mean, square), (settings.learning_rate, *BETAS, EPSILON)
    rooms = [
        sac.Rooms(
            actor.layout.values(),
            actor.layout.errors(),
            critics.room(1).reshape(2, -1),
            critics.layout.errors(),
            aligned(TILE),
            aligned(LINE),
        )
        for _ in range(crew.threads)
    ]

    def call(drawn: Drawn, steps: Transitions) -> Callable[[Any], None]:
        noise = torch.randn(2, *drawn.units.shape).numpy()
        nets = crew.net(actor), crew.net(critics, targets)
        return partial(sac.updates, *nets, drawn, noise, heat, rules, settings.tau, wanted)

    optimizers = actor.optimizer, critics.optimizer, temperature
    return lambda draws: crew.run(draws, call, rooms, optimizers)


def dqn_at_once(
    settings: DQNSettings, learner: Learner, networks: Sequence[Stacks]
) -> Callable[[Iterable[Transitions], float], dict[str, float]]:
    """`networks` are the policy's and its target. The result takes draws and a learning rate."""
    from rllib_lite.kernels import dqn

    values, target = networks
    crew = _Crew(learner, settings.minibatch_size, dqn.TERMS)
    limits = (settings.max_grad_norm or math.inf, settings.huber_delta or math.inf)
    layout = values.layout
    rooms = [(layout.values(), layout.errors(), aligned(LINE)) for _ in range(crew.threads)]

    def call(rate: float, drawn: Drawn, steps: Transitions) -> Callable[[Any], None]:
        masks = steps.next_obs[-1].numpy() if learner.control.is_masked else np.zeros((1, 0), bool)
        net = crew.net(values, target)
        adam = (rate, *BETAS, EPSILON)
        return partial(dqn.updates, net, drawn, masks, adam, *limits, settings.target_every)

    return lambda draws, rate: crew.run(draws, partial(call, rate), rooms, [values.optimizer])
