"""Small `Worker` classes for the tests of worker groups and of shared updates."""

import copy
import os
import time

import ray

from rllib_lite.cluster import Dispatch, Worker, register


class Plain(Worker):
    def __init__(self, base=0):
        super().__init__()
        self.base = base
        self.rank_at_start = os.environ["RANK"]

    def getenv(self, key):
        return os.environ.get(key)

    def pid(self):
        return os.getpid()

    def nap(self, seconds):
        time.sleep(seconds)
        return self.rank

    def fail(self):
        if self.rank == 1:
            raise KeyError("only on rank 1")

    @register(Dispatch.BROADCAST)
    def add(self, values):
        return [self.base + self.rank + value for value in values]

    @register(Dispatch.RANK_ZERO)
    def first(self):
        return self.rank_at_start, self.world_size

    @register(Dispatch.SCATTER)
    def echo(self, rows):
        return rows

    @register(Dispatch.SCATTER, split=("left", "right"))
    def pair(self, whole, left, right):
        return [(self.rank, len(whole), a, b) for a, b in zip(left, right, strict=True)]


@ray.remote
class Decorated(Worker):
    def __init__(self, word):
        self.word = word

    @register(Dispatch.BROADCAST)
    def say(self):
        return f"{self.word} {self.rank}"


def update_alone(config, policy, batch, peers=None):
    """The metrics and the weights after one iteration's updates."""
    from builders import trainer_for

    trainer = trainer_for(config, copy.deepcopy(policy), peers=peers)
    return trainer.update(batch, 1), dict(trainer.learner.policy.state_dict())


class SharedUpdate(Worker):
    def __init__(self):
        from rllib_lite.workers.meeting import meet_peers

        self.peers = meet_peers("a key", "cpu", self.rank, self.world_size, 60)

    def update(self, *case):
        return update_alone(*case, self.peers)
