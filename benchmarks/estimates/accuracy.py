"""How well estimates from a log match true returns. Prints the figures in docs/estimates.md.

`accuracy` logs each simulator, trains IQL on the log with the command, and scores that policy and
the simulator's rules in the run's model. `no_effect` counts the policies that are called better
where no action matters. `speed` times the estimate beside the default training.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from gymnasium import spaces
from logged_tasks import TASKS, Rule, Task
from product import train
from scipy.stats import spearmanr

from rllib_lite import load_policy
from rllib_lite.estimates.judging import MOST_OUTSIDE_LOG, against_log
from rllib_lite.estimates.model.storing import read_model
from rllib_lite.estimates.playing import Act, play
from rllib_lite.estimates.results import read_returns
from rllib_lite.storage.history import History
from rllib_lite.storage.records.estimates import Estimate

SEED = 2
"""The seed of the logs. The models were developed on those of seeds 0 and 1."""
IQL = "algorithm.type=iql"


class Scored(NamedTuple):
    """One policy on one simulator."""

    name: str
    true_return: float
    estimate: Estimate


def action_space_of(task: Task) -> str:
    space: Any = task.make().action_space
    if isinstance(space, spaces.Discrete):
        return f"offline.action_space.n={space.n}"
    return f"offline.action_space={{low: {space.low[0]}, high: {space.high[0]}}}"


def as_act(rule: Rule) -> Act:
    def act(obs: torch.Tensor, time: int) -> torch.Tensor:
        actions = np.array([rule(row) for row in obs.float().numpy()], float)
        return torch.from_numpy(actions).reshape(len(obs), -1)

    return act


def score_all(task: Task, history: History) -> Iterator[Scored]:
    """The run's own policy, and then each rule in the same model, as a baseline would be."""
    own = history.estimate
    assert own and own.fitted.model and own.results
    yield Scored("IQL", task.true_return(load_policy(history.storage.root).act), own)
    model = read_model(history.storage.fetch(own.fitted.model))
    behaviour = read_returns(history.storage.fetch(own.results), "behaviour_return")
    for name, rule in task.rules.items():
        played = play(model, as_act(rule), history.config.seed)
        estimate = against_log(own.fitted, played, behaviour, model.held_out.returns.numpy())
        yield Scored(name, task.true_return(rule), estimate)


def scored_on(task: Task) -> list[Scored]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.parquet")
        task.write_log(log, SEED)
        run = train(
            f"offline.data={log}",
            IQL,
            "iterations=20",
            action_space_of(task),
            measure=lambda run: list(score_all(task, History.of(run["run_dir"]))),
        )
    return run["figure"]


def accuracy() -> bool:
    correlations = []
    is_close = []
    is_truly_better = []
    is_called_better = []
    rows = []
    for name, task in TASKS.items():
        logged = task.true_return(task.logging_policy(seed=999))
        policies = scored_on(task)
        true_returns = np.array([policy.true_return for policy in policies])
        estimates = np.array([policy.estimate.mean_return for policy in policies])
        errors = np.abs(estimates - true_returns) / np.ptp(true_returns)
        trusted = np.array([not policy.estimate.doubt for policy in policies])
        called_better = np.array([policy.estimate.result == "better" for policy in policies])
        is_inside = (
            np.array([policy.estimate.outside_log for policy in policies]) <= MOST_OUTSIDE_LOG
        )
        deserves_it = is_inside & (true_returns >= logged + 0.1 * abs(logged))

        correlations.append(spearmanr(true_returns, estimates).statistic)
        is_close += list(errors[trusted] <= 0.1)
        is_truly_better += list(true_returns[called_better] > logged)
        is_called_better += list(called_better[deserves_it])
        print(f"{name}: the logging policy earns {logged:.5g}")
        for policy, estimate in zip(policies, estimates, strict=True):
            print(
                f"  {policy.name:34} true {policy.true_return:11.5g}  estimate {estimate:11.5g}  "
                f"outside {policy.estimate.outside_log:4.0%}  {policy.estimate.result}",
                flush=True,
            )
        largest_miss = np.abs(estimates - true_returns)[trusted].max(initial=0) / abs(logged)
        rows.append(
            f"| {name} | {len(policies)} | {correlations[-1]:.2f} | {trusted.sum()} | "
            f"{errors[trusted].max(initial=0):.1%} | {largest_miss:.0%} | {called_better.sum()} |"
        )

    error_titles = "their largest error, of the range | of the logged return"
    print(f"| simulator | policies | rank correlation | trusted | {error_titles} | `better` |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    print(f"trusted estimates within 10% of the range: {sum(is_close)} of {len(is_close)}")
    print(f"`better` that is true: {sum(is_truly_better)} of {len(is_truly_better)}")
    print(f"10% better, inside, and called so: {sum(is_called_better)} of {len(is_called_better)}")
    targets = [
        min(correlations) >= 0.85,
        np.mean(is_close) >= 0.9,
        np.mean(is_truly_better) >= 0.95,
        np.mean(is_called_better) >= 0.7,
    ]
    return all(targets)


def no_effect(logs: int = 10) -> bool:
    """The policy and the model learn from the same noise, so both may like the same actions."""
    results = []
    for seed in range(logs):
        rng = np.random.default_rng(seed)
        steps = 3000
        obs = rng.normal(size=(steps, 3))
        columns = {
            "episode": np.arange(steps) // 10,
            "obs": obs.tolist(),
            "action": rng.integers(4, size=steps),
            "reward": obs[:, 0] + rng.normal(size=steps),
            "terminated": np.arange(steps) % 10 == 9,
        }
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(pa.table(columns), f"{folder}/log.parquet")
            run = train(f"offline.data={folder}/log.parquet", IQL, "iterations=8")
        results.append(run["estimate"]["result"])
    print(f"where no action matters: {results}", flush=True)
    return results.count("better") <= 0.05 * logs


def seconds_of_estimate(run: dict[str, Any]) -> float:
    estimate = History.of(run["run_dir"]).estimate
    assert estimate
    return estimate.fitted.seconds + estimate.seconds


def speed() -> bool:
    task = TASKS["Battery"]  # It has the most columns.
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.parquet")
        task.write_log(log, SEED, episodes=596)  # 100,128 steps.
        run = train(f"offline.data={log}", IQL, action_space_of(task), measure=seconds_of_estimate)
    print(
        f"on 100,000 steps: estimate {run['figure']:.0f} s, training {run['train_seconds']:.0f} s"
    )
    return run["figure"] <= run["train_seconds"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (accuracy, no_effect, speed)}
    met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
