"""What an environment may return, and what becomes of one that breaks the contract."""

import contextlib
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from below_flow import evaluate, train
from gymnasium import spaces
from runs import IN_PROCESS, metrics, small
from toy_envs import CartPoleVectorEnv, OneAtATime, Scripted

from rllib_lite import load_config, load_policy
from rllib_lite.envs.native import NativeSlots
from rllib_lite.errors import ClusterError, EnvError, InputError, RunError

SHORT = ("iterations=2", "evaluation.every=1")


@pytest.fixture
def scripted(tmp_path):
    def run(*overrides, **script):
        gym.registry.pop("Scripted-v0", None)
        gym.register("Scripted-v0", lambda: Scripted(**script))
        return train(small(*SHORT, "env.id=Scripted-v0", *overrides), tmp_path / "run")

    yield run
    del gym.registry["Scripted-v0"]


@pytest.mark.parametrize(
    ("space", "obs", "found"),
    [
        (spaces.Discrete(4), 7, "obs is 7, but observation_space says Discrete(4)"),
        (spaces.Discrete(4, start=1), 0, "obs is 0"),
        (spaces.Discrete(4), 1.5, "obs is 1.5, of dtype float64"),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 3]), "obs is [1 3]"),
        (spaces.MultiBinary(2), np.array([0, 2], np.int8), "obs is [0 2]"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([1, 256]), "of dtype int64"),
        (None, np.zeros(1, np.float32), "obs is of shape (1,)"),
        (None, 0.5, "obs is of shape ()"),
        (None, None, "obs is of shape () and dtype object"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, "obs.a is missing"),
    ],
)
def test_a_late_observation_outside_its_space_is_named(scripted, space, obs, found):
    with pytest.raises(
        InputError, match=re.escape(found) + r".* step 5 of the episode with seed \d"
    ):
        scripted(space=space, at=5, obs=obs)


@pytest.mark.parametrize(
    "script", [{"reward": "1.5"}, {"reward": np.ones(2)}, {"reward": None}, {"ends": "False"}]
)
def test_a_late_reward_or_flag_that_is_no_number_is_named(scripted, script):
    with pytest.raises(InputError, match=r"give one number. That was in step 5"):
        scripted(at=5, **script)


def test_a_vector_form_is_held_to_its_space_too():
    class Shrinks(CartPoleVectorEnv):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs[:1], *rest

    slots = NativeSlots(Shrinks(3), Shrinks(1), Shrinks(2))
    with pytest.raises(InputError, match=r"the shape \(1, 4\) for 3 of Box.* step 1 of"):
        slots.step(np.zeros(3, int), np.ones(3, bool))


def test_a_box_beyond_its_bounds_gives_one_warning(scripted, caplog):
    assert scripted(obs=np.array([0, 2.5], np.float32))["status"] == "finished"
    assert caplog.text.count("obs holds 2.5, beyond the bounds of Box(0.0, 1.0") == 1


@pytest.mark.parametrize(
    "one", [np.ones(1), np.ones((1, 1), bool), np.array(1), np.int8(1), torch.ones(1)]
)
def test_arrays_of_one_element_are_numbers(scripted, one):
    summary = scripted(reward=one, ends=one, cut=np.zeros(1, bool), info={"success": one})
    assert (summary["eval_return"], summary["eval_success"]) == (1, 1)


def test_info_may_be_none(scripted):
    assert scripted(info=None, reset_info=None)["eval_return"] == 5


def test_sys_exit_in_a_step_is_a_failure_with_its_traceback(scripted):
    with pytest.raises(EnvError, match=r"(?s)toy_envs.py.* in step.*SystemExit: 0"):
        scripted(at=3, call=lambda: sys.exit(0))


@pytest.mark.parametrize(
    "setting",
    [
        "env.id=quits:now",
        "env.id=quits_on_import:Env",
        "env.problems=quits:now",
        "model.id=quits:now",
        "algorithm.estimator=quits:now",
        "filter.metric=quits:now",
    ],
)
def test_sys_exit_anywhere_in_the_users_code(tmp_path, monkeypatch, setting):
    (tmp_path / "quits.py").write_text("import sys\ndef now(*given):\n    sys.exit(0)\n")
    (tmp_path / "quits_on_import.py").write_text("raise SystemExit(0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises((RunError, InputError), match=r"(?s)quits\w*.py.*SystemExit: 0"):
        train(small(setting, recipe="cartpole-grpo"), tmp_path / "run")


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_deadline_holds_without_workers(scripted, in_thread):
    def freeze():
        while True:
            with contextlib.suppress(Exception):
                time.sleep(0.01 if in_thread else 1000)

    def run():
        with pytest.raises(ClusterError, match=r"0.3 s. If it is only slow, raise faults.collect"):
            scripted("faults.collect_seconds=0.3", "evaluation.every=null", at=5, call=freeze)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result() if in_thread else run()


def test_episodes_that_never_end_are_cut_off_and_counted(scripted, caplog, monkeypatch, tmp_path):
    for module in ("policies", "monitoring"):
        monkeypatch.setattr(f"rllib_lite.control.{module}.LONGEST_EPISODE", 30)
    groups = ("rollout.mode=groups", "evaluation.max_episode_steps=40")
    assert scripted(*groups, ends=False)["eval_return"] == 40
    assert [line["episode_length"] for line in metrics(tmp_path / "run")] == [30, 30]
    assert caplog.text.count("12 of a collector's 12 episodes had not ended after 30 steps") == 1
    assert "3 of 3 evaluation episodes had not ended after 40 steps" in caplog.text
    assert "evaluation.max_episode_steps decides" in caplog.text
    assert scripted(*groups, "evaluation.max_episode_steps=50", ends=False)["eval_return"] == 50


def test_a_simulator_that_allows_one_instance(tmp_path):
    config = small("env.id=toy_envs:OneAtATime", "rollout.envs=1")
    assert train(config, tmp_path / "one")["eval_return"] == 5
    assert evaluate(tmp_path / "one", 4)["mean_return"] == 5
    with pytest.raises(EnvError, match=r"instance 2 in one process.*give rollout.envs and"):
        train(small("env.id=toy_envs:OneAtATime"), tmp_path / "many")
    assert not OneAtATime.is_open


def test_lending_the_only_environment_to_evaluations_changes_no_weight(tmp_path):
    digests = {
        train(small("rollout.envs=1", f"evaluation.every={every}"), tmp_path / every)[
            "weights_digest"
        ]
        for every in ("1", "null")
    }
    assert len(digests) == 1


def test_an_ignored_seed_is_named_with_its_cost(tmp_path, caplog):
    train(small("iterations=1"), tmp_path / "sound")
    assert not caplog.text
    train(small("iterations=1", "env.id=toy_envs:Unseeded", "rollout.mode=groups"), tmp_path / "a")
    assert re.search("Unseeded ignores its seed.*start apart.*resuming is not exact", caplog.text)


LEARNING = ("iterations=15", "rollout.envs=8", "rollout.steps=16", "algorithm.learning_rate=0.01")


@pytest.mark.parametrize(
    "bounds",
    ["low: 16, high: 28", "low: 0, high: 0.01", "low: 1e9, high: 1000000001, dtype: float64"],
)
def test_any_range_of_actions_is_as_easy_as_any_other(tmp_path, bounds):
    config = small(*LEARNING, f"env={{id: 'toy_envs:Thermostat', kwargs: {{{bounds}}}}}")
    assert train(config, tmp_path)["eval_return"] > -0.05
    low, high = config.env.kwargs["low"], config.env.kwargs["high"]
    action = load_policy(tmp_path).act(np.zeros(1))[0]
    assert action == pytest.approx(low + 0.375 * (high - low), abs=0.05 * (high - low), rel=0)


def test_clipping_does_not_draw_the_default_policy_off_the_best_action(tmp_path):
    env = "env={id: 'toy_envs:Thermostat', kwargs: {low: 16, high: 32}}"
    config = load_config({"env": {"id": "unset"}}, env, "iterations=15", *IN_PROCESS)
    assert train(config, tmp_path)["eval_return"] > -0.05


@pytest.mark.parametrize("bounds", ["low: 0, high: 1", "low: 200, high: 203"])
def test_bytes_are_scaled_by_their_bounds(tmp_path, bounds):
    env = f"env={{id: 'toy_envs:Flags', kwargs: {{{bounds}}}}}"
    assert (
        train(small(*LEARNING, env, "evaluation.final_episodes=20"), tmp_path)["eval_return"] == 1
    )
