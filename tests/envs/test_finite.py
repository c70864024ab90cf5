import multiprocessing
import os
import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from torch.utils.data import DataLoader, DistributedSampler
from toy_envs import NESTED, Anything
from victims import is_alive

from rllib_lite.base.spaces import SpaceTree
from rllib_lite.envs import (
    Exhausted,
    FiniteVectorEnv,
    LogWriter,
    check_nan_observation,
    generate_nan_observation,
)
from rllib_lite.errors import EnvError, InputError

BACKENDS = ("inline", "subprocess", "shared_memory")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def length_of(problem):
    return 3 * problem % 5 + 1


class Shard(gym.Env):
    """Plays each problem that `problems` yields. Shows the problem and the steps taken."""

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, problems, sentinel=False, fault=None):
        self.problems, self.sentinel, self.fault = problems, sentinel, fault
        self.left, self.obs = None, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        self.left = self.left or iter(self.problems)
        self.problem = next(self.left, None)
        if self.problem is None:
            self.left = None
            if self.sentinel:
                return generate_nan_observation(self.observation_space), {}
            raise Exhausted
        self.obs[:] = int(self.problem), 0
        return self.obs, {"pid": os.getpid()}

    def step(self, action):
        assert self.problem is not None, "an exhausted environment was stepped"
        if self.fault:
            self.fault()
        self.obs[1] += 1
        problem, steps = map(int, self.obs)
        return self.obs, 1.0, steps == length_of(problem), False, {"problem": problem}


def shards(problems, envs, **options):
    return [partial(Shard, range(rank, problems, envs), **options) for rank in range(envs)]


class Tracker(LogWriter):
    def __init__(self):
        self.events, self.passes = [], []

    def on_env_all_ready(self):
        self.events.append("ready")
        self.steps, self.resets, self.finals = Counter(), [], {}

    def on_env_reset(self, env_id, obs):
        self.resets.append(int(obs[0]))

    def on_env_step(self, env_id, obs, rew, done, info):
        self.steps[info["problem"]] += rew
        if done:
            self.finals[int(obs[0])] = int(obs[1])

    def on_env_all_done(self):
        self.events.append("done")
        self.passes.append((dict(self.steps), self.finals, sorted(self.resets)))


def play(env):
    """One pass. Returns how many steps were marked as taken."""
    obs, infos = env.reset(seed=0)
    taken = 0
    while (live := infos["live"]).any():
        assert env.observation_space.contains(obs)
        obs, rewards, _, _, infos = env.step(env.action_space.sample())
        assert infos["stepped"].tolist() == live.tolist() == (rewards == 1).tolist()
        taken += live.sum()
    return taken


@every_backend
@pytest.mark.parametrize(("problems", "envs"), [(100, 5), (101, 5), (3, 8), (0, 2)])
@pytest.mark.parametrize("sentinel", [False, True])
def test_each_problem_is_played_once_in_each_pass(backend, problems, envs, sentinel):
    lengths, tracker = {problem: length_of(problem) for problem in range(problems)}, Tracker()
    env_fns = shards(problems, envs, sentinel=sentinel)
    with FiniteVectorEnv(env_fns, backend, [tracker], nan_sentinel=sentinel) as env:
        assert [play(env), play(env)] == [sum(lengths.values())] * 2
        with pytest.raises(gym.error.ResetNeeded):
            env.step(env.action_space.sample())
    assert tracker.passes == [(lengths, lengths, list(lengths))] * 2
    assert tracker.events == ["ready", "done"] * 2


def test_a_data_loader_may_have_workers_of_its_own():
    def make(rank):
        sampler = DistributedSampler(range(10), 2, rank)
        return Shard(DataLoader(range(10), None, sampler=sampler, num_workers=1))

    tracker = Tracker()
    with FiniteVectorEnv([partial(make, 0), partial(make, 1)], "subprocess", tracker) as env:
        play(env)
    assert tracker.passes[0][2] == list(range(10))


def test_processes_can_be_spawned():
    with FiniteVectorEnv(
        [lambda: gym.make("CartPole-v1")], "shared_memory", context="spawn"
    ) as env:
        assert env.reset(seed=3)[0][0].tolist() == gym.make("CartPole-v1").reset(seed=3)[0].tolist()


@every_backend
def test_a_nested_observation_arrives_intact(backend):
    tree, plain = SpaceTree(NESTED), [Anything(), Anything()]
    with FiniteVectorEnv([Anything] * 2, backend) as env:
        found = [env.reset(seed=4)[0], env.step(np.array([5, 6]))[0]]
    expected = [
        [one.reset(seed=4 + at)[0] for at, one in enumerate(plain)],
        [one.step(5)[0] for one in plain],
    ]
    for batch, singles in zip(found, expected, strict=True):
        np.testing.assert_equal(list(iterate(env.observation_space, batch)), singles)
        for leaf in tree.leaves:
            array = leaf.pick(batch)
            assert (array.shape, array.dtype) == ((2, *leaf.space.shape), leaf.space.dtype)


def test_the_step_that_ends_an_episode_shows_both_its_end_and_the_next_start():
    with FiniteVectorEnv([partial(Shard, [5, 7])]) as env:
        env.reset()
        obs, _, terminated, _, infos = env.step([0])
    assert (obs.tolist(), terminated.tolist()) == ([[7, 0]], [True])
    assert (infos["final_obs"][0].tolist(), infos["final_info"]["problem"][0]) == ([5, 1], 5)


def test_sentinels():
    sentinel = generate_nan_observation(NESTED)
    assert check_nan_observation(sentinel)
    assert sentinel["sensors"]["gear"] == 2**63 - 1
    assert sentinel["lamps"].tolist() == [127] * 4
    assert (sentinel["sensors"]["front"]["cameras"][1] == 255).all()
    assert np.isnan(sentinel["sensors"]["front"]["speed"])
    assert not check_nan_observation(sentinel | {"place": np.array([np.nan, 0.0])})
    assert not check_nan_observation(NESTED.sample())
    text = spaces.Dict(note=spaces.Text(5), x=spaces.Box(0, 1))
    assert check_nan_observation(generate_nan_observation(text))
    for ordinary in ("", "nan", np.array(["nan"]), {"note": "", "x": np.nan}, {}, np.array([True])):
        assert not check_nan_observation(ordinary)


def test_without_the_opt_in_a_sentinel_is_an_observation():
    with FiniteVectorEnv(shards(0, 1, sentinel=True)) as env:
        obs, infos = env.reset()
    assert np.isnan(obs).all()
    assert infos["live"].tolist() == [True]


def raises():
    raise ZeroDivisionError("the market is closed")


def dies():
    if not os.fork():  # A child that outlives it, and holds its pipe open.
        time.sleep(2)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("backend", "fault", "message"),
    [
        *((name, raises, r"(?s)environment 1 raised.*in raises.*is closed") for name in BACKENDS),
        *((name, dies, r"environment 1 died: .* signal 9") for name in BACKENDS[1:]),
        ("subprocess", partial(os._exit, 7), r"environment 1 died: .* exit status 7"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing(backend, fault, message):
    tracker, before = Tracker(), set(Path("/dev/shm").glob("*"))
    env_fns = [partial(Shard, [1]), partial(Shard, [1], fault=fault)]
    env = FiniteVectorEnv(env_fns, backend, [tracker])
    env.reset()
    with pytest.raises(EnvError, match=message):
        env.step([0, 0])
    assert tracker.events == ["ready", "done"]
    assert not multiprocessing.active_children()
    assert set(Path("/dev/shm").glob("*")) <= before
    with pytest.raises(gym.error.ClosedEnvironmentError):
        env.reset()


def test_the_processes_go_when_their_parent_is_killed():
    def parent(pipe):
        env = FiniteVectorEnv(shards(9, 3), "shared_memory")
        pipe.send(env.reset()[1]["pid"].tolist())
        time.sleep(60)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=parent, args=[theirs])
    process.start()
    children = [psutil.Process(pid) for pid in ours.recv()]
    process.kill()
    process.join()
    psutil.wait_procs(children, 5)
    assert not any(map(is_alive, children))


@every_backend
def test_bad_arguments(backend):
    with pytest.raises(EnvError, match="environment 1 raised while running make"):
        FiniteVectorEnv([Anything, raises], backend)
    with pytest.raises(InputError, match="environment 1 has the spaces"):
        FiniteVectorEnv([Anything, partial(Shard, [])], backend)
    with pytest.raises(InputError, match=f"Did you mean {backend}"):
        FiniteVectorEnv([Anything], backend[:-1])
    with FiniteVectorEnv(shards(4, 2), backend) as env:
        env.reset()
        with pytest.raises(InputError, match="got 1 actions; give 2"):
            env.step([0])
    assert not multiprocessing.active_children()


def test_infos_of_mixed_types_and_a_logger_that_is_empty():
    class Pays(Shard):
        def step(self, action):
            return *super().step(action)[:4], {"pnl": 0.75 if self.problem == 2 else 0}

    class Rewards(LogWriter):
        seen = ()

        def __len__(self):
            return len(self.seen)

        def on_env_step(self, env_id, obs, rew, done, info):
            self.seen += (info["pnl"],)

    with FiniteVectorEnv(
        [partial(Pays, [1]), partial(Pays, [2])], loggers=(log := Rewards())
    ) as env:
        env.reset()
        assert env.step([0, 0])[4]["pnl"].tolist() == list(log.seen) == [0, 0.75]
