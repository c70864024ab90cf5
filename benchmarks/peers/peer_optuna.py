"""Stable-Baselines3's PPO under Optuna's sampler and pruner, with our rungs and our confirmation.

In the peers' environment: peer_optuna.py CONFIG_JSON SPACE_JSON TRIALS. Prints one JSON object.
"""

import json
import sys
import time
from statistics import fmean
from typing import Any

import optuna
import stable_baselines3
import torch
from peer_sb3 import make_envs, on_policy
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import sync_envs_normalization

Config = dict[str, Any]


def score(model: Any, config: Config, episodes: int) -> float:
    envs = make_envs(config, min(episodes, 25), 2**30 + 1000 * config["seed"], training=False)
    sync_envs_normalization(model.env, envs)
    return float(evaluate_policy(model, envs, episodes)[0])


class Pruning(BaseCallback):
    """Reports each periodic evaluation to `trial`, and raises if that is to be pruned."""

    def __init__(self, trial: optuna.Trial, config: Config) -> None:
        super().__init__()
        self.trial = trial
        self.config = config
        self.iteration = 0

    def _on_rollout_start(self) -> None:
        evaluation = self.config["evaluation"]
        if self.iteration and self.iteration % evaluation["every"] == 0:
            self.trial.report(
                score(self.model, self.config, evaluation["episodes"]), self.iteration
            )
            if self.trial.should_prune():
                raise optuna.TrialPruned
        self.iteration += 1
        self.trial.set_user_attr("iterations", self.iteration)

    def _on_step(self) -> bool:
        return True


def trained(config: Config, values: Config, seed: int, trial: optuna.Trial | None = None) -> float:
    """The final score of a run whose algorithm has `values`."""
    config = config | {"seed": seed, "algorithm": config["algorithm"] | values}
    rollout = config["rollout"]
    model = on_policy(
        config,
        stable_baselines3,
        {"activation_fn": torch.nn.Tanh},
        env=make_envs(config, rollout["envs"], seed, training=True),
        batch_size=config["algorithm"]["minibatch_size"],
        gamma=config["algorithm"]["gamma"],
        seed=seed,
        device="cpu",
    )
    steps = config["iterations"] * rollout["envs"] * rollout["steps"]
    model.learn(steps, Pruning(trial, config) if trial else None)
    return score(model, config, config["evaluation"]["final_episodes"])


def suggested(trial: optuna.Trial, name: str, text: str) -> float:
    if text.startswith("["):
        return trial.suggest_categorical(name, json.loads(text))
    scale, _, bounds = text.removesuffix(")").partition("(")
    low, high = map(float, bounds.split(","))
    return trial.suggest_float(name, low, high, log=scale == "log")


def main() -> None:
    config, space, trials = map(json.loads, sys.argv[1:])
    torch.set_num_threads(1)  # With networks this small, a second thread only slows it down.
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def objective(trial: optuna.Trial) -> float:
        values = {name: suggested(trial, name, text) for name, text in space.items()}
        return trained(config, values, 0, trial)

    started = time.time()
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.SuccessiveHalvingPruner(config["evaluation"]["every"], 3),
    )
    own = {name: config["algorithm"][name] for name in space}
    study.enqueue_trial(own)
    study.optimize(objective, trials)
    trials_seconds = time.time() - started

    finished = [trial for trial in study.trials[1:] if trial.state.name == "COMPLETE"]
    finalists = sorted(finished, key=lambda trial: -trial.value)[:3]
    means = [fmean(trained(config, trial.params, seed) for seed in (1, 2)) for trial in finalists]
    winner = finalists[means.index(max(means))].params
    iterations = fmean(trial.user_attrs["iterations"] for trial in study.trials)
    result = {
        "trials_seconds": trials_seconds,
        "saved": 1 - iterations / config["iterations"],
        "scores": [trained(config, winner, seed) for seed in range(3, 8)],
        "own_scores": [trained(config, own, seed) for seed in range(3, 8)],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
