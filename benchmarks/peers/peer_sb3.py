"""Stable-Baselines3, sb3-contrib's RecurrentPPO or SBX, on one of our configs.

In the peers' environment: peer_sb3.py CONFIG_JSON THREADS [sbx]. Prints one JSON object.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, sync_envs_normalization


class RolloutStarts(BaseCallback):
    """Notes when each collection begins. The second begins when the first iteration has ended."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def _on_rollout_start(self) -> None:
        self.times.append(time.time())

    def _on_step(self) -> bool:
        return True


def make_envs(config: dict[str, Any], count: int, seed: int, training: bool) -> Any:
    source = config["env"]["id"]
    if source.startswith("ALE/"):
        options = {"clip_reward": training, "terminal_on_life_loss": False}
        games = make_atari_env(f"ale_py:{source}", count, seed, 0, None, options, {"frameskip": 1})
        return VecFrameStack(games, 4)
    if ":" in source:  # One of ours, from a file that imports only Gymnasium.
        module, name = source.split(":")
        path = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py")
        source = runpy.run_path(str(path))[name]
    envs, algorithm = make_vec_env(source, count, seed), config["algorithm"]
    which = config["model"]["normalize_observations"], algorithm.get("normalize_rewards", False)
    return VecNormalize(envs, training, *which, gamma=algorithm["gamma"]) if any(which) else envs


def scheduled(value: float, schedule: str) -> Any:
    return {"constant": value, "linear": lambda left: value * left}[schedule]


def on_policy(config: dict[str, Any], library: Any, policy: dict[str, Any], **common: Any) -> Any:
    algorithm, network = config["algorithm"], config["model"]
    policy["net_arch"] = {"pi": network["hidden"], "vf": network["hidden"]}
    policy["log_std_init"] = network["initial_log_std"]
    kind, name = library.PPO, "CnnPolicy" if network["cnn"] == "nature" else "MlpPolicy"
    if network["memory"]:
        from sb3_contrib import RecurrentPPO

        kind, name = RecurrentPPO, "MlpLstmPolicy"
        policy["lstm_hidden_size"] = network["memory_size"]
    return kind(
        name,
        n_steps=config["rollout"]["steps"],
        n_epochs=algorithm["epochs"],
        learning_rate=scheduled(algorithm["learning_rate"], algorithm["learning_rate_schedule"]),
        clip_range=scheduled(algorithm["clip_low"], algorithm["clip_schedule"]),
        gae_lambda=algorithm["gae_lambda"],
        ent_coef=algorithm["entropy_coef"],
        max_grad_norm=algorithm["max_grad_norm"],
        policy_kwargs=policy,
        **common,
    )


def off_policy(config: dict[str, Any], library: Any, policy: dict[str, Any], **common: Any) -> Any:
    """In our rhythm: a batch of steps, and then its updates."""
    algorithm, rollout = config["algorithm"], config["rollout"]
    steps, ratio = rollout["envs"] * rollout["steps"], algorithm["updates_per_step"]
    if algorithm["type"] == "sac":
        own = {"tau": algorithm["tau"]}
    else:
        own = {
            "n_steps": algorithm["n_step"],
            "target_update_interval": round(algorithm["target_every"] / ratio),
            "exploration_fraction": algorithm["epsilon_steps"] / (steps * config["iterations"]),
            "exploration_final_eps": algorithm["epsilon"],
        }
    return getattr(library, algorithm["type"].upper())(
        "MlpPolicy",
        train_freq=rollout["steps"],
        gradient_steps=round(steps * ratio),
        learning_rate=algorithm["learning_rate"],
        buffer_size=algorithm["replay_steps"],
        learning_starts=algorithm["learning_starts"],
        policy_kwargs=policy | {"net_arch": config["model"]["hidden"]},
        **own,
        **common,
    )


def main() -> None:
    config = json.loads(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    rollout, algorithm, activation = (
        config["rollout"],
        config["algorithm"],
        config["model"]["activation"],
    )
    library, function = (
        stable_baselines3,
        {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[activation],
    )
    if sys.argv[3:] == ["sbx"]:
        import jax
        import sbx

        library, function = sbx, getattr(jax.nn, activation)
    model = (on_policy if algorithm["type"] == "ppo" else off_policy)(
        config,
        library,
        {"activation_fn": function},
        env=make_envs(config, rollout["envs"], config["seed"], training=True),
        batch_size=algorithm["minibatch_size"],
        gamma=algorithm["gamma"],
        seed=config["seed"],
        device="cpu",
    )
    starts = RolloutStarts()
    started = time.perf_counter()
    model.learn(config["iterations"] * rollout["envs"] * rollout["steps"], starts)
    seconds = time.perf_counter() - started
    episodes = config["evaluation"]["final_episodes"]
    envs = make_envs(config, min(episodes, 25), 2**30, training=False)
    if isinstance(envs, VecNormalize):
        sync_envs_normalization(model.env, envs)
    mean, _ = evaluate_policy(model, envs, episodes)
    result = {"env_steps": model.num_timesteps, "train_seconds": seconds, "eval_return": mean}
    if len(starts.times) > 1:
        result["first_iteration_at"] = starts.times[1]
    print(json.dumps({name: float(value) for name, value in result.items()}))


if __name__ == "__main__":
    main()
