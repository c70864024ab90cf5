"""The whole flow beside its peers, on the same networks, steps, epochs and minibatches.

A short trial picks each peer's thread and worker count. Then all contenders take turns, once for
each seed. Ours runs with the default worker settings.
"""

import argparse
import contextlib
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from product import STAGES, peak_memory, train

from rllib_lite import load_config
from rllib_lite.cluster.embedded import usable_cores

OURS = "rllib-lite"
SB3 = "Stable-Baselines3"
SBX = "SBX"
RLLIB = "RLlib"
REJAX = "rejax"
CORES = usable_cores()
Run = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """A config, and what ours is to reach on it."""

    config: tuple[str, ...]
    training: dict[str, float]
    """By peer, how many times as fast our training is to be. 0 only reports the ratio."""
    command: float = 0
    """How many times as fast as Stable-Baselines3's our whole command is to be."""
    most_mib: float | None = None
    """The limit of our peak memory, which then has a run of its own in which it is watched."""
    most_start: float | None = None
    """The limit of our time to the first finished iteration, over Stable-Baselines3's."""
    variants: dict[str, str] = field(default_factory=dict)
    """Overrides by name, which get lines of their own and are not held to the targets."""


_CHEETAH = (
    "halfcheetah-ppo",
    "iterations=40",
    "algorithm.center_rewards=false",
    "evaluation={every: null, final_episodes: 4}",
)
_PLAIN_DQN = (  # As the peers compute it.
    "cartpole-dqn",
    "model.normalize_observations=false",
    "algorithm.huber_delta=1",
    "algorithm.normalize_rewards=false",
    "algorithm.learning_rate_schedule=constant",
    "evaluation.every=null",
)
_SPREAD = (  # Each agent's critic sees its own observation, as the peer's does.
    "spread-mappo",
    "multi_agent.critic=own",
    "iterations=40",
    "rollout={envs: 20, steps: 100}",
    "model.normalize_observations=false",
    "algorithm={epochs: 8, minibatch_size: 500, gamma: 0.95, entropy_coef: 0.01, "
    "learning_rate: 1e-3, learning_rate_schedule: constant, normalize_rewards: false}",
    "evaluation.every=null",
)
_ON_ENVPOOL = {"on EnvPool": "env.backend=envpool"} if importlib.util.find_spec("envpool") else {}
WORKLOADS = {
    "wide": Workload(
        ("cartpole-wide",),
        {SB3: 7, SBX: 1, RLLIB: 6, REJAX: 0},
        command=1.8,
        most_mib=900,
        most_start=1.5,
    ),
    "narrow": Workload(("cartpole-narrow",), {SB3: 6, SBX: 1, REJAX: 0}, command=2),
    "halfcheetah": Workload(_CHEETAH, {SB3: 3}),
    "acrobot": Workload(("cartpole-wide", "env.id=Acrobot-v1"), {SB3: 2}, variants=_ON_ENVPOOL),
    "busy": Workload(("cartpole-wide",), {SB3: 5}),
    "sac": Workload(("pendulum-sac", "iterations=100", "evaluation.every=null"), {SB3: 2, SBX: 1}),
    "dqn": Workload(_PLAIN_DQN, {SB3: 2, SBX: 1}),
    "spread": Workload(_SPREAD, {RLLIB: 3}),
    "pong": Workload(("pong-ppo", "iterations=98", "evaluation.final_episodes=2"), {SB3: 1}),
    "recurrent": Workload(("cartpole-novel-lstm",), {SB3: 1}),
}
USUAL_WORKLOADS = [name for name in WORKLOADS if name not in ("pong", "recurrent")]
PEERS: dict[str, tuple[str, list[tuple[object, ...]]]] = {
    # Each peer's script, and the choices of its further arguments: threads, then worker processes.
    SB3: ("peer_sb3.py", [(1,), (CORES,)]),  # SubprocVecEnv needs a process for each copy.
    SBX: ("peer_sb3.py", [(CORES, "sbx")]),
    RLLIB: ("peer_rllib.py", [(1, 0), (CORES, 0), (1, CORES), (CORES, CORES)]),
    REJAX: ("peer_rejax.py", [()]),
}


def run_peer(python: str, name: str, choice: Sequence[object], *config: str) -> Run:
    """Train with the peer `name`, and return what it reports, with its command's times."""
    script = Path(__file__).with_name("peers") / PEERS[name][0]
    command = [python, script, load_config(*config).model_dump_json(), *map(str, choice)]
    started = time.time()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.time() - started
    if done.returncode:
        sys.exit(done.stderr)
    run = json.loads(done.stdout.splitlines()[-1])
    if "first_iteration_at" in run:
        run["first_iteration_seconds"] = run["first_iteration_at"] - started
    return run | {"command_seconds": seconds}


def fastest_choice(python: str, name: str, config: Sequence[str]) -> tuple[object, ...]:
    """The threads and workers with which the peer `name` is fastest on an eighth of the run."""
    choices = list(dict.fromkeys(PEERS[name][1]))
    if len(choices) == 1:
        return choices[0]
    short = f"iterations={max(load_config(*config).iterations // 8, 1)}"
    speeds = {choice: speed(run_peer(python, name, choice, *config, short)) for choice in choices}
    print(f"{config[0]}, {name}: steps/s by (threads, workers):", speeds, file=sys.stderr)
    return max(speeds, key=lambda choice: speeds[choice])


def measure(python: str, workload: Workload, peers: list[str], seeds: int) -> dict[str, list[Run]]:
    """Each contender's runs of `workload`."""
    contenders: dict[str, Callable[..., Run]] = {OURS: train}
    for name, override in workload.variants.items():
        contenders[f"{OURS} {name}"] = lambda *config, last=override: train(*config, last)
    for name in workload.training:
        if name in peers:
            choice = fastest_choice(python, name, workload.config)
            contenders[name] = partial(run_peer, python, name, choice)

    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for seed in range(seeds):
        for name, contender in contenders.items():
            with peak_memory() as peak:
                run = contender(*workload.config, f"seed={seed}", "learner.device=cpu")
            runs[name].append(run | {"peak_bytes": peak[0]})
    if workload.most_mib:
        # Looking often enough to catch the peak of a short run would slow the timed ones.
        with peak_memory(every_seconds=0.2) as peak:
            train(*workload.config, "learner.device=cpu")
        runs[OURS][0]["peak_bytes"] = max(runs[OURS][0]["peak_bytes"], peak[0])
    return runs


def speed(run: Run) -> float:
    """Environment steps for each second of training. With several agents, each one's count."""
    return run["env_steps"] / run["train_seconds"]


def peak_mib(runs: list[Run]) -> float:
    """The highest memory of any of `runs`."""
    return max(run["peak_bytes"] for run in runs) / 2**20


def with_range(values: Sequence[float], form: str) -> str:
    """The median of `values` and their range, each in the format `form`."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def learns_as_well(ours: list[Run], theirs: list[Run]) -> bool:
    """Whether our median return is within a tenth of the peer's, or above it."""
    our_return = statistics.median(run["eval_return"] for run in ours)
    their_return = statistics.median(run["eval_return"] for run in theirs)
    return our_return >= their_return - abs(their_return) / 10


def report(title: str, workload: Workload, runs: dict[str, list[Run]]) -> list[str]:
    """Print the table of one workload, and return the targets that it has missed."""
    ours = runs[OURS]
    missed = []
    print(f"\n| {title} | steps/s | ours is faster by | command | ours by | returns | memory |")
    print("|---|---|---|---|---|---|---|")
    for name, theirs in runs.items():
        pairs = list(zip(ours, theirs, strict=True))
        training = [speed(our) / speed(their) for our, their in pairs]
        command = [their["command_seconds"] / our["command_seconds"] for our, their in pairs]
        is_peer = name in workload.training
        cells = (
            name,
            with_range([speed(run) for run in theirs], ",.0f"),
            with_range(training, ".1f") if is_peer else "",
            f"{statistics.median(run['command_seconds'] for run in theirs):.1f} s",
            with_range(command, ".1f") if is_peer else "",
            ", ".join(f"{run['eval_return']:,.0f}" for run in theirs),
            f"{peak_mib(theirs):,.0f} MiB",
        )
        print(f"| {' | '.join(cells)} |")
        if is_peer and statistics.median(training) < workload.training[name]:
            missed.append(f"training against {name}")
        if is_peer and not learns_as_well(ours, theirs):
            missed.append(f"the return against {name}")
        if name == SB3 and statistics.median(command) < workload.command:
            missed.append("the whole command")
    if workload.most_mib and peak_mib(ours) > workload.most_mib:
        missed.append("memory")
    if SB3 in runs and report_start(ours, runs[SB3]) > (workload.most_start or float("inf")):
        missed.append("the time to the first iteration")
    report_our_time(ours)
    return [f"{title}: {target}" for target in missed]


def report_start(ours: list[Run], theirs: list[Run]) -> float:
    """Print the time from the command to the first finished iteration. Returns ours over theirs."""
    our_seconds = [run["first_iteration_seconds"] for run in ours]
    their_seconds = [run["first_iteration_seconds"] for run in theirs]
    ratios = [our / their for our, their in zip(our_seconds, their_seconds, strict=True)]
    print(
        f"\nThe first iteration ends after {with_range(our_seconds, '.1f')} s, and that of {SB3} "
        f"after {with_range(their_seconds, '.1f')} s: {with_range(ratios, '.2f')} times as late"
    )
    return statistics.median(ratios)


def report_our_time(ours: list[Run]) -> None:
    """Print where our training time went, and what a step takes on disk."""
    lines = [line for run in ours for line in run["metrics"]]
    total = sum(line["seconds"] for line in lines)
    shares = {stage: sum(line[f"{stage}_seconds"] for line in lines) / total for stage in STAGES}
    shares["Prefect and the journal"] = 1 - sum(shares.values())
    print("Our time:", ", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
    print("Collectors:", ", ".join(str(run["collectors"]) for run in ours))
    step_bytes = max(run["bytes"] / run["env_steps"] for run in ours)
    print(f"On disk: {step_bytes:,.0f} bytes a step", flush=True)


@contextlib.contextmanager
def one_core_busy() -> Iterator[None]:
    """Have another process keep a core busy during the block."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def main() -> None:
    """Measure the workloads, and exit with the targets that were missed, if any were."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has peers.txt")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=USUAL_WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file for every run's figures")
    options = parser.parse_args()
    results = {}
    missed = []
    for name in options.workloads:
        workload = WORKLOADS[name]
        with one_core_busy() if name == "busy" else contextlib.nullcontext():
            results[name] = measure(options.peer_python, workload, options.peers, options.runs)
        missed += report(name, workload, results[name])
        if options.json:
            options.json.write_text(json.dumps(results))
    if missed:
        sys.exit("\nMissed:\n" + "\n".join(missed))


if __name__ == "__main__":
    main()
