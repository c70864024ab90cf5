"""Stable-Baselines3's PPO on one of our configs. Runs in the peers' environment.

Usage: peer_sb3.py CONFIG_JSON THREADS. Prints one JSON object.
"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def main() -> None:
    config = json.loads(sys.argv[1])
    torch.set_num_threads(int(sys.argv[2]))
    rollout, algorithm, hidden = config["rollout"], config["algorithm"], config["model"]["hidden"]
    model = PPO(
        "MlpPolicy",
        make_vec_env(config["env"]["id"], rollout["envs"], config["seed"]),
        n_steps=rollout["steps"],
        batch_size=algorithm["minibatch_size"],
        n_epochs=algorithm["epochs"],
        learning_rate=algorithm["learning_rate"],
        gamma=algorithm["gamma"],
        gae_lambda=algorithm["gae_lambda"],
        policy_kwargs={"net_arch": {"pi": hidden, "vf": hidden}, "activation_fn": torch.nn.Tanh},
        seed=config["seed"],
        device="cpu",
    )
    started = time.perf_counter()
    model.learn(config["iterations"] * rollout["envs"] * rollout["steps"])
    seconds = time.perf_counter() - started
    mean, _ = evaluate_policy(model, make_vec_env(config["env"]["id"], 25, 2**30), 100)
    result = {"env_steps": model.num_timesteps, "train_seconds": seconds, "eval_return": mean}
    print(json.dumps({name: float(value) for name, value in result.items()}))


if __name__ == "__main__":
    main()
