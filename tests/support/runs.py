"""Running the product as its users do, and reading what it leaves."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from rllib_lite import load_config

COMMAND = [str(Path(sys.executable).with_name("rllib-lite"))]
IN_PROCESS = ("rollout.workers=0", "learner.workers=0")
AUTO = ("rollout.workers=auto", "learner.workers=auto")
SMALL = (
    "iterations=6",
    "rollout.envs=4",
    "rollout.steps=24",
    "algorithm.epochs=2",
    "algorithm.minibatch_size=32",
    "algorithm.normalize_rewards=true",
    "model.normalize_observations=true",
    "evaluation.every=2",
    "evaluation.episodes=2",
    "evaluation.final_episodes=3",
    "faults.backoff_seconds=0.01",
)
GROUPS = ("rollout.groups=4", "rollout.group_size=3")


def small(*overrides, recipe="cartpole-ppo"):
    """A run of a second or so that uses every kind of state."""
    return load_config(recipe, *SMALL, *GROUPS, *IN_PROCESS, *overrides)


def cli(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    variables = os.environ | (env or {})
    return subprocess.run(
        command, capture_output=True, text=True, env=variables, timeout=600, **options
    )


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def eventually(condition, seconds=60, pause=0.05):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
    return value


def task_states(state):
    """The last state of each task of a flow run, by name, once the server has recorded all."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    only = FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})

    def recorded():
        with get_client(sync_client=True) as client:
            runs = client.read_task_runs(flow_run_filter=only)
        done = all(run.start_time and run.state and run.state.is_final() for run in runs)
        ordered = sorted(runs, key=lambda run: run.start_time) if done else []
        states = {run.name: run.state_name for run in ordered}
        return "release" in states and states

    return eventually(recorded)


def dial(folder, *overrides):
    settings = ("iterations=3", "algorithm.learning_rate=0.05", "evaluation.every=null")
    env = f"env={{id: 'toy_envs:Dial', kwargs: {{flipped: '{folder / 'flipped'}'}}}}"
    return small(*settings, env, "algorithm.normalize_rewards=false", *overrides)


def off_policy(name, *overrides):
    """A run of a moment, whose window of three batches turns over."""
    own = {"type": name, "replay_steps": 40, "learning_starts": 20, "minibatch_size": 8}
    settings = {
        "iterations": 7,
        "env": {"id": "CartPole-v1" if name == "dqn" else "Pendulum-v1", "max_episode_steps": 11},
        "rollout": {"envs": 2, "steps": 8},
        "model": {"hidden": [16]},
        "algorithm": own | {"updates_per_step": 0.25},
        "evaluation": {"every": 3, "episodes": 2, "final_episodes": 2},
    }
    return load_config(settings, *IN_PROCESS, *overrides)


def offline(data, *overrides, name="bc"):
    settings = {
        "iterations": 2,
        "offline": {"data": str(data), "estimate": False},
        "model": {"hidden": [16]},
        "algorithm": {"type": name, "updates": 4, "minibatch_size": 16},
        "evaluation": {"every": None, "final_episodes": 2},
    }
    return load_config(settings, *IN_PROCESS, *overrides)


def brief(env, *overrides, **kwargs):
    """A run of a few hundredths of a second on `env`, which is made with `kwargs`."""
    settings = {
        "name": "brief",
        "iterations": 2,
        "env": {"id": env, "kwargs": kwargs},
        "rollout": {"envs": 2, "steps": 8},
        "algorithm": {"epochs": 1},
        "evaluation": {"every": 1, "episodes": 2, "final_episodes": 2},
        "faults": {"retries": 0},
    }
    return load_config(settings, *IN_PROCESS, *overrides)


def files_in(folder):
    """The bytes of every file at any depth, by its path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
