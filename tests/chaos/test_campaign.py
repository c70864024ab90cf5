"""Real runs, real faults, and the weights of an undisturbed run at the end.

`make chaos` runs the seeded campaign; CHAOS_SEED picks another. docs/faults.md has the table.
"""

import contextlib
import functools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from below_flow import train, train_to
from faults import FAULTS, ONLY_ON_RAY, flow_run_id, rides_out, small_disk
from program_runs import program_config
from ray_nodes import free_port, listens
from runs import IN_PROCESS, eventually
from talk import warm_up, with_tools
from tiny_models import text_config
from victims import Victim

from rllib_lite import load_config
from rllib_lite.config.loading import config_text
from rllib_lite.data import Batch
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
GRPO = ("rollout.groups=8", "filter.max_skips=99999")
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
        "cartpole-ppo": IN_ONE_PROCESS,
        "cartpole-grpo": (*GRPO, *IN_ONE_PROCESS),
        "pendulum-sac": (*SAC, *IN_ONE_PROCESS),
    },
    "Ray": {
        "cartpole-grpo": (*GRPO, "rollout.workers=2"),
        "lunarlander-ppo": ("rollout.envs=8", "rollout.workers=2", "learner.workers=2"),
        "cartpole-dqn": (*DQN, *ON_RAY),
    },
}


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


def open_ended(recipe, *overrides):
    """A run with no end in sight, whose length can be chosen later without changing its past."""
    settings = [setting for setting in overrides if "=" in setting]
    names = type(load_config(recipe, *settings).algorithm).model_fields
    schedules = [f"algorithm.{name}=constant" for name in names if name.endswith("_schedule")]
    return recipe, *overrides, *schedules, "iterations=99999"


def finish_after(faults, victim, at_least=0):
    """Inflict `faults` on an open-ended run, and end it soon after. Returns its summary."""
    rng = random.Random(SEED)
    for fault in faults:
        victim.reach(victim.iteration + 1)
        time.sleep(rng.random())
        iteration = victim.iteration
        started = time.monotonic()
        FAULTS[fault](victim)
        seconds = time.monotonic() - started
        print(f"\n  {fault}, after iteration {iteration}: {seconds:.0f} s", end="")
    if victim.process.poll() is None:
        FAULTS["SIGTERM"](victim)
    length = max(History.of(victim.run_dir).furthest + 2, at_least)
    victim.arguments.append(f"iterations={length}")
    return victim.finish()


@pytest.fixture
def survives(tmp_path, prefect, undisturbed):
    """Checks that a run with `faults` ends as one without. Gives its summary and its output."""

    def check(faults, *arguments, at_least=0, run_dir=None):
        arguments = open_ended(*arguments)
        with Victim(tmp_path / "victim", arguments, prefect, run_dir) as victim:
            summary = finish_after(faults, victim, at_least)
            length = f"iterations={summary['iteration']}"
            assert summary["weights_digest"] == undisturbed(*arguments, length)
            assert "Traceback" not in victim.said
            assert "(raylet)" not in victim.said
            victim.leaves_nothing()
        return summary, victim.said

    return check


@pytest.mark.parametrize(("place", "recipe"), plan())
def test_campaign(tmp_path, survives, place, recipe):
    assert sum(map(len, plan().values())) >= 70
    faults = plan()[place, recipe]
    disk = tmp_path / "disk"
    with small_disk(disk) if "disk full" in faults else contextlib.nullcontext():
        survives(faults, *arguments_of(recipe, *RUNS[place][recipe]), run_dir=disk / "run")


@pytest.mark.parametrize(
    "arguments",
    [
        "cartpole-novel-lstm rollout.workers=1",
        "cartpole-dyna",
        "pendulum-dyna rollout.workers=1",
        "bandit-llm",
        "pendulum-sac rollout.workers=1",
        "cartpole-dqn",
    ],
)
def test_other_recipes_are_killed_and_resumed(survives, arguments):
    survives(["kill -9", "learner killed"], *arguments.split(), "evaluation.final_episodes=2")


def test_an_offline_run_is_killed_and_resumed(tmp_path, survives):
    train(load_config("pendulum-ppo", "iterations=2", *IN_PROCESS), tmp_path / "logs")
    settings = (f"offline.data={tmp_path / 'logs'}", "algorithm.updates=30")
    survives(
        ["kill -9", "learner killed"], "pendulum-iql", *settings, "evaluation.final_episodes=1"
    )


def test_a_run_with_tools_and_async_rewards_is_killed(tmp_path, survives, tiny):
    train(warm_up(tiny()), tmp_path / "start")
    (tmp_path / "run.yaml").write_text(config_text(with_tools(tiny())))
    arguments = (str(tmp_path / "run.yaml"), "--from", str(tmp_path / "start"))
    summary, _ = survives(["kill -9", "collector killed", "kill -9"], *arguments)
    assert summary["eval_info"]["info.tool_calls"] == 1


def test_a_sharded_learner_is_lost_in_an_update_and_in_a_save(
    tmp_path, survives, tiny, monkeypatch
):
    def in_a_save(pattern):
        order = json.dumps([pattern, "before", None])
        return lambda victim: rides_out(victim, lambda: victim.order("boundary", order), "again")

    def in_an_update(signal):
        return lambda victim: rides_out(victim, lambda: victim.order("trap", signal), "again")

    faults = {
        "rank 1 killed in an update": in_an_update("SIGKILL"),
        "rank 1 frozen in an update": in_an_update("SIGSTOP"),
        "rank 1 killed as it saves its weights": in_a_save("*/state.shard-1.safetensors"),
        "rank 0 killed as it saves the optimiser": in_a_save("*/learner.safetensors"),
    }
    for name, fault in faults.items():
        monkeypatch.setitem(FAULTS, name, fault)
    settings = ("learner.sharding=fsdp", "learner.workers=2", "language.lora_rank=null")
    settings += ("algorithm.type=ranks:Trapped", "faults.train_seconds=30", "evaluation.every=null")
    # Rare enough that most new learners have updates to make up.
    settings += ("storage.checkpoint_share=0.01", "evaluation.final_episodes=2")
    (tmp_path / "run.yaml").write_text(config_text(text_config(tiny(), *settings)))
    survives([*faults, "kill -9"], str(tmp_path / "run.yaml"))
    assert '"rebuild"' in (tmp_path / "victim/run/journal.jsonl").read_text()


def processes_of_programs():
    """Programs, their keepers and launchers, and the daemons that they leave."""
    commands = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
    return [each for each in commands if "daemon-of-a-" in each or ".launcher_main" in each]


def test_an_agent_programs_run_is_killed_and_leaves_no_process(tmp_path, survives, tiny):
    train(warm_up(tiny()), tmp_path / "start")
    settings = ("language.lora_rank=null", "rollout.envs=4", "evaluation.final_episodes=2")
    config = program_config(tiny(), "leaves_a_daemon", *settings, reward="agent_programs:letters")
    (tmp_path / "run.yaml").write_text(config_text(config))
    arguments = (str(tmp_path / "run.yaml"), "--from", str(tmp_path / "start"))
    faults = ["kill -9", "collector killed", "Ctrl-C", "kill -9"]
    for place in ("rollout.workers=auto", "rollout.workers=2"):
        summary, _ = survives(faults, *arguments, place, run_dir=tmp_path / place)
        assert summary["eval_info"]["info.tool_calls"] == 1
        eventually(lambda: not processes_of_programs(), 10)


GAMES = {
    "a team": ("spread-mappo", "rollout.envs=4", "rollout.steps=37"),
    "self-play": ("tictactoe-self-play", "rollout.envs=8", "rollout.steps=101"),
}
"""Their batches end in the middle of episodes, from which each new process has to go on."""


@pytest.mark.parametrize("name", GAMES)
def test_several_agents_are_killed_in_mid_episode(tmp_path, survives, name):
    arguments = (*GAMES[name], "evaluation={every: 5, episodes: 2, final_episodes: 4}")
    here = ["kill -9", "kill -9 inside a group", "collector killed", "kill -9 while pruning"]
    on_ray = ["collector killed", "learner killed", "kill -9"]
    for place, faults in (("rollout.workers=auto", here), ("rollout.workers=2", on_ray)):
        survives(faults, *arguments, place, at_least=12, run_dir=tmp_path / place)
        history = History.of(tmp_path / place)
        assert not any(line["restarted_episodes"] for line in history.metrics())
        (first, *_) = history.checkpoint().open_episodes
        assert Batch.read(history.storage.fetch(first)).num_steps


SIMULATORS = {
    "pong": "pong-ppo rollout.workers=2 rollout.steps=32 evaluation.max_episode_steps=9",
    "halfcheetah": "halfcheetah-ppo",
    "masks and a wrapper": "taxi-ppo env.wrappers=simulators:Scaled",
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_real_simulators_are_killed_and_resumed(survives, name):
    _, said = survives(["kill -9"], *SIMULATORS[name].split(), "evaluation.final_episodes=1")
    assert "cannot be restored" not in said


def test_a_steered_run_is_killed_and_resumed(tmp_path, prefect):
    first = open_ended("cartpole-ppo", "evaluation.final_episodes=1")
    steered = (*first, "algorithm.entropy_coef=0.05")
    with Victim(tmp_path, (*steered, *IN_PROCESS), prefect) as victim:
        train_to(3, load_config(*first, *IN_PROCESS), victim.run_dir)
        shutil.copytree(victim.run_dir, tmp_path / "whole")
        summary = finish_after(["kill -9"], victim)
    config = load_config(*steered, *IN_PROCESS, f"iterations={summary['iteration']}")
    assert summary["weights_digest"] == train(config, tmp_path / "whole")["weights_digest"]


def test_the_flow_is_killed_while_it_trains_ahead_of_its_server(tmp_path, undisturbed):
    arguments = open_ended(*arguments_of("cartpole-ppo", *IN_ONE_PROCESS))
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


def test_a_users_algorithm_learns_cartpole_and_is_killed_on_the_way(survives):
    path = str(Path(__file__).parents[2] / "examples/a2c.yaml")
    faults = ["kill -9", "learner killed", "kill -9"]
    summary, _ = survives(faults, path, at_least=load_config(path).iterations)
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


@pytest.mark.parametrize("place", [IN_ONE_PROCESS, ON_RAY], ids=["one process", "Ray"])
def test_sigterm_does_not_wait_for_a_server_that_is_gone(tmp_path, place):
    with EmbeddedServer(HEADLESS) as server:
        server.wait_until_ready()
        access = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.password}
        arguments = open_ended(*arguments_of("cartpole-ppo", *place))
        with Victim(tmp_path, arguments, access) as victim:
            victim.reach(5)
            server.close()
            FAULTS["SIGTERM"](victim)
            assert victim.process.returncode == 143
            assert "Interrupted. The same command continues" in victim.said
            assert victim.summary()["status"] == "interrupted"
