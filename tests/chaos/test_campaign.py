"""Real runs, real faults, and the weights of an undisturbed run at the end.

`make chaos` runs the seeded campaign; CHAOS_SEED picks another. docs/faults.md has the table.
"""

import contextlib
import functools
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from below_flow import train, train_to
from faults import FAULTS, ONLY_ON_RAY, flow_run_id, rides_out, small_disk
from ray_nodes import free_port, listens
from runs import IN_PROCESS, eventually
from talk import warm_up, with_tools
from victims import Victim

from rllib_lite import load_config
from rllib_lite.config.loading import config_text
from rllib_lite.hosting.embedded_server import HEADLESS, EmbeddedServer
from rllib_lite.storage.history import History

pytestmark = pytest.mark.slow
SEED = int(os.environ.get("CHAOS_SEED", 0))
COMMON = (
    "faults.collect_seconds=8",
    "faults.train_seconds=8",
    "faults.evaluate_seconds=8",
    "evaluation.every=2",
    "evaluation.episodes=2",
)
ON_RAY = ("rollout.workers=1",)
# Constant schedules, so that a length which is chosen at the end changes nothing before it.
OPEN_ENDED = ("iterations=99999", "algorithm.learning_rate_schedule=constant")
PPO = ("algorithm.clip_schedule=constant",)
GRPO = (*PPO, "rollout.groups=8", "filter.max_skips=99999")
SAC = ("rollout.steps=16", "algorithm.replay_steps=400")
DQN = ("rollout.steps=64", "algorithm.replay_steps=2000", "storage.keep_rollouts=1")
ENVS = {
    "cartpole-ppo": "CartPole-v1",
    "cartpole-grpo": "CartPole-v1",
    "lunarlander-ppo": "LunarLander-v3",
    "pendulum-sac": "Pendulum-v1",
    "cartpole-dqn": "CartPole-v1",
}
IN_ONE_PROCESS = ("rollout.workers=auto", "rollout.envs=1")
"""With one environment there is one collector, however slow the machine makes its steps."""
RUNS = {
    "one process": {
        "cartpole-ppo": (*PPO, *IN_ONE_PROCESS),
        "cartpole-grpo": (*GRPO, *IN_ONE_PROCESS),
        "pendulum-sac": (*SAC, *IN_ONE_PROCESS),
    },
    "Ray": {
        "cartpole-grpo": (*GRPO, "rollout.workers=2"),
        "lunarlander-ppo": (*PPO, "rollout.envs=8", "rollout.workers=2", "learner.workers=2"),
        "cartpole-dqn": (*DQN, *ON_RAY),
    },
}
# As a share of the run, which must not end before a slow fault lands.
LAST_MOMENT = 0.6


def suits(fault, place, recipe):
    unsuited = "open episodes" if recipe == "cartpole-grpo" else "the verdicts"
    if place != "Ray" and fault in ONLY_ON_RAY:
        return False
    return unsuited not in fault and (fault != "disk full" or os.geteuid() == 0)


def plan():
    """Every fault once in one process and once on Ray, dealt out over the recipes."""
    rng = random.Random(SEED)
    hands = {(place, recipe): [] for place in RUNS for recipe in RUNS[place]}
    for place, recipes in RUNS.items():
        for fault in rng.sample(list(FAULTS), len(FAULTS)):
            able = [hands[place, recipe] for recipe in recipes if suits(fault, place, recipe)]
            if able:
                min(able, key=len).append(fault)
    return hands


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, prefect):
    @functools.cache
    def digest(*arguments):
        with Victim(tmp_path_factory.mktemp("undisturbed"), arguments, prefect) as victim:
            return victim.finish()["weights_digest"]

    return digest


def arguments_of(recipe, *overrides):
    return recipe, *COMMON, "env.id=toy_envs:Trapped", f"env.kwargs.id={ENVS[recipe]}", *overrides


def inflict_one(fault, victim):
    iteration = victim.iteration
    started = time.monotonic()
    FAULTS[fault](victim)
    print(f"\n  {fault}, after iteration {iteration}: {time.monotonic() - started:.0f} s", end="")


def inflict(faults, victim, iterations):
    rng = random.Random(SEED)
    moments = sorted(rng.randrange(1, int(iterations * LAST_MOMENT)) for _ in faults)
    for fault, moment in zip(faults, moments, strict=True):
        victim.reach(moment)
        time.sleep(rng.random() * 0.1)
        inflict_one(fault, victim)


def finish_after(faults, victim):
    """Inflict `faults` on an open-ended run, and end it soon after. Returns its summary."""
    rng = random.Random(SEED)
    for fault in faults:
        victim.reach(victim.iteration + 1)
        time.sleep(rng.random())
        inflict_one(fault, victim)
    if victim.process.poll() is None:
        FAULTS["SIGTERM"](victim)
    victim.arguments.append(f"iterations={History.of(victim.run_dir).furthest + 5}")
    return victim.finish()


@pytest.mark.parametrize(("place", "recipe"), plan())
def test_campaign(tmp_path, prefect, undisturbed, place, recipe):
    assert sum(map(len, plan().values())) >= 70
    faults = plan()[place, recipe]
    arguments = arguments_of(recipe, *RUNS[place][recipe], *OPEN_ENDED)
    disk = tmp_path / "disk"
    with (
        small_disk(disk) if "disk full" in faults else contextlib.nullcontext(),
        Victim(tmp_path, arguments, prefect, disk / "run") as victim,
    ):
        summary = finish_after(faults, victim)
        length = f"iterations={summary['iteration']}"
        assert summary["weights_digest"] == undisturbed(*arguments, length)
        assert "Traceback" not in victim.said
        assert "(raylet)" not in victim.said
        victim.leaves_nothing()


@pytest.mark.parametrize(
    "recipe", ["cartpole-novel-lstm", "cartpole-dyna", "pendulum-dyna", "bandit-llm"]
)
def test_other_recipes_are_killed_and_resumed(tmp_path, prefect, undisturbed, recipe):
    iterations = 8 if recipe == "bandit-llm" else 30
    arguments = (recipe, f"iterations={iterations}", "evaluation.final_episodes=2")
    with Victim(tmp_path, arguments, prefect) as victim:
        inflict(["kill -9", "learner killed"], victim, iterations)
        assert victim.finish()["weights_digest"] == undisturbed(*arguments)


def test_a_run_with_tools_and_async_rewards_is_killed(tmp_path, prefect, undisturbed, tiny):
    train(warm_up(tiny()), tmp_path / "start")
    (tmp_path / "run.yaml").write_text(config_text(with_tools(tiny(), "iterations=60")))
    arguments = (str(tmp_path / "run.yaml"), "--from", str(tmp_path / "start"))
    with Victim(tmp_path / "victim", arguments, prefect) as victim:
        inflict(["kill -9", "collector killed", "kill -9"], victim, 60)
        summary = victim.finish()
    assert summary["weights_digest"] == undisturbed(*arguments)
    assert summary["eval_info"]["info.tool_calls"] == 1


SIMULATORS = {
    "pong": "pong-ppo iterations=10 rollout.steps=32 evaluation.max_episode_steps=9",
    "halfcheetah": "halfcheetah-ppo iterations=12",
    "masks and a wrapper": "taxi-ppo iterations=30 env.wrappers=simulators:Scaled",
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_real_simulators_are_killed_and_resumed(tmp_path, prefect, undisturbed, name):
    arguments = (*SIMULATORS[name].split(), "evaluation.final_episodes=1")
    with Victim(tmp_path, arguments, prefect) as victim:
        inflict(["kill -9"], victim, 10)
        assert victim.finish()["weights_digest"] == undisturbed(*arguments)
        assert "cannot be restored" not in victim.said


@pytest.mark.parametrize("recipe", ["pendulum-sac", "cartpole-dqn", "pendulum-iql"])
def test_runs_on_stored_steps_are_killed_and_resumed(tmp_path, prefect, undisturbed, recipe):
    arguments = (recipe, "iterations=40", "evaluation.final_episodes=1")
    if recipe == "pendulum-iql":
        train(load_config("pendulum-ppo", "iterations=2", *IN_PROCESS), tmp_path / "logs")
        arguments += (f"offline.data={tmp_path / 'logs'}", "algorithm.updates=30")
    with Victim(tmp_path / "victim", arguments, prefect) as victim:
        inflict(["kill -9", "learner killed"], victim, 40)
        assert victim.finish()["weights_digest"] == undisturbed(*arguments)


def test_a_steered_run_is_killed_and_resumed(tmp_path, prefect):
    first = ("cartpole-ppo", "iterations=200", "evaluation.final_episodes=1")
    steered = (*first, "algorithm.entropy_coef=0.05")
    with Victim(tmp_path, steered, prefect) as victim:
        train_to(3, load_config(*first, *IN_PROCESS), victim.run_dir)
        shutil.copytree(victim.run_dir, tmp_path / "whole")
        victim.arguments.append("rollout.workers=0")
        inflict(["kill -9"], victim, 50)
        whole = train(load_config(*steered, *IN_PROCESS), tmp_path / "whole")
        assert victim.finish()["weights_digest"] == whole["weights_digest"]


def test_the_flow_is_killed_while_it_trains_ahead_of_its_server(tmp_path, undisturbed):
    arguments = arguments_of("cartpole-ppo", *PPO, *IN_ONE_PROCESS, *OPEN_ENDED)
    own_server = {"PREFECT_API_URL": "", "PREFECT_HOME": str(tmp_path / "prefect")}
    with Victim(tmp_path, arguments, own_server) as victim:
        for stop in (victim.kill, lambda: FAULTS["Ctrl-C"](victim)):
            victim.reach(1)
            stop()
            assert victim.summary()["status"] == "interrupted"
        summary = finish_after([], victim)
        length = f"iterations={summary['iteration']}"
        assert summary["weights_digest"] == undisturbed(*arguments, length)
        victim.leaves_nothing()


def test_a_users_algorithm_learns_cartpole_and_is_killed_on_the_way(tmp_path, prefect, undisturbed):
    arguments = (str(Path(__file__).parents[2] / "examples/a2c.yaml"),)
    with Victim(tmp_path, arguments, prefect) as victim:
        inflict(["kill -9", "learner killed", "kill -9"], victim, 200)
        summary = victim.finish()
    assert summary["weights_digest"] == undisturbed(*arguments)
    assert summary["eval_return"] >= 475


def test_the_prefect_server_is_away_for_a_minute(tmp_path, undisturbed):
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    env = os.environ | {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_UI_ENABLED": "false"}
    app = [
        "--factory",
        "prefect.server.api.server:create_app",
        "--log-level=error",
        f"--port={port}",
    ]

    with contextlib.ExitStack() as stack:

        def serve():
            server = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", "uvicorn", *app], env=env)
            )
            stack.callback(server.kill)
            eventually(lambda: listens(port), 120)
            return server

        server = serve()
        arguments = arguments_of("cartpole-ppo", *IN_ONE_PROCESS, "iterations=1500")
        victim = stack.enter_context(
            Victim(tmp_path / "victim", arguments, {"PREFECT_API_URL": api})
        )
        victim.reach(20)
        flow_run = flow_run_id(victim)
        server.kill()
        time.sleep(60)
        assert victim.iteration > 100
        serve()
        assert victim.finish()["weights_digest"] == undisturbed(*arguments)
        assert httpx.get(f"{api}/flow_runs/{flow_run}").json()["state_name"] == "Completed"
        assert "Traceback" not in victim.said


def test_the_embedded_prefect_server_is_killed(tmp_path, undisturbed):
    arguments = arguments_of("cartpole-ppo", *ON_RAY, "iterations=400")
    with Victim(tmp_path, arguments, {}) as victim:
        victim.reach(20)
        (server,) = (
            p for p in victim.descendants() if "server_process.py" in " ".join(p.cmdline())
        )
        server.kill()
        rides_out(victim, victim.child("ray::collector").kill, "was lost")
        FAULTS["SIGTERM"](victim)
        assert victim.finish()["weights_digest"] == undisturbed(*arguments)
        assert "could not record" not in victim.said


def test_sigterm_does_not_wait_for_a_server_that_is_gone(tmp_path):
    with EmbeddedServer(HEADLESS) as server:
        server.wait_until_ready()
        access = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.password}
        arguments = arguments_of("cartpole-ppo", *IN_ONE_PROCESS, *OPEN_ENDED)
        with Victim(tmp_path, arguments, access) as victim:
            victim.reach(5)
            server.close()
            victim.process.terminate()
            assert victim.process.wait(10) == 143
            assert victim.summary()["status"] == "interrupted"
            victim.leaves_nothing()
