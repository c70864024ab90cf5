"""RLlib's PPO on one of our configs, in the peers' environment.

Usage: peer_rllib.py CONFIG_JSON THREADS ENV_RUNNERS. Prints one JSON object on its last line.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def build(config: dict[str, Any], runners: int) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    rollout, algorithm = config["rollout"], config["algorithm"]
    network = DefaultModelConfig(
        fcnet_hiddens=config["model"]["hidden"], fcnet_activation="tanh", vf_share_layers=False
    )
    peer = PPOConfig().environment(config["env"]["id"], disable_env_checking=True)
    if config["multi_agent"]:
        peer = with_one_shared_policy(peer, config["env"]["id"])
    return (
        peer.env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=rollout["envs"] // max(runners, 1),
            num_cpus_per_env_runner=0,
            rollout_fragment_length=rollout["steps"],
        )
        .training(
            train_batch_size_per_learner=rollout["envs"] * rollout["steps"],
            minibatch_size=algorithm["minibatch_size"],
            num_epochs=algorithm["epochs"],
            lr=algorithm["learning_rate"],
            gamma=algorithm["gamma"],
            lambda_=algorithm["gae_lambda"],
            clip_param=algorithm["clip_low"],
            vf_loss_coeff=algorithm["value_coef"],
            entropy_coeff=algorithm["entropy_coef"],
            vf_clip_param=1e9,
            use_kl_loss=False,
            grad_clip=algorithm["max_grad_norm"],
        )
        .rl_module(model_config=network)
        .debugging(seed=config["seed"], log_sys_usage=False)
        .build_algo()
    )


def make_game(env_id: str) -> Any:
    import mpe2  # noqa: F401 - It registers its games.
    import pettingzoo

    return pettingzoo.make("parallel", env_id)


def with_one_shared_policy(peer: Any, env_id: str) -> Any:
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    register_env("game", lambda _: ParallelPettingZooEnv(make_game(env_id)))
    return peer.environment("game").multi_agent(
        policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared"
    )


def greedy_return_of_agents(module: Any, env_id: str) -> float:
    """The mean over the agents and over 100 episodes."""
    import numpy as np
    import torch

    env = make_game(env_id)
    total = 0.0
    for episode in range(100):
        observations, _ = env.reset(seed=2**30 + episode)
        while env.agents:
            obs = torch.from_numpy(np.stack(list(observations.values())))
            actions = module.forward_inference({"obs": obs})["action_dist_inputs"].argmax(1)
            observations, rewards, *_ = env.step(
                dict(zip(env.agents, actions.tolist(), strict=True))
            )
            total += float(np.mean(list(rewards.values())))
    return total / 100


def greedy_return(module: Any, env_id: str) -> float:
    import gymnasium as gym
    import numpy as np
    import torch

    envs = gym.make_vec(env_id, 100, "sync")
    (obs, _), live, totals = envs.reset(seed=2**30), np.ones(100, bool), np.zeros(100)
    while live.any():
        logits = module.forward_inference({"obs": torch.from_numpy(obs)})["action_dist_inputs"]
        obs, rewards, terminated, truncated, _ = envs.step(logits.argmax(1).numpy())
        totals += rewards * live
        live &= ~(terminated | truncated)
    return float(totals.mean())


def main(home: Path) -> None:
    # docs/architecture.md says why Ray would otherwise call out and listen beyond loopback.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray
    import torch

    config, threads, runners = map(json.loads, sys.argv[1:])
    ray.init("local", include_dashboard=False, log_to_driver=False)
    algorithm = build(config, runners)
    torch.set_num_threads(threads)
    started = time.perf_counter()
    for _ in range(config["iterations"]):
        result = algorithm.train()
    seconds = time.perf_counter() - started
    env_id = config["env"]["id"]
    steps = int(result["num_env_steps_sampled_lifetime"])
    if config["multi_agent"]:
        steps *= len(make_game(env_id).possible_agents)
        score = greedy_return_of_agents(algorithm.get_module("shared"), env_id)
    else:
        score = greedy_return(algorithm.get_module(), env_id)
    facts = {"train_seconds": seconds, "env_steps": steps, "eval_return": score}
    algorithm.stop()
    ray.shutdown()
    print(json.dumps(facts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
