"""The whole flow beside its peers, on the same networks, steps, epochs and minibatches.

A short trial picks each peer's thread and worker count. Then all contenders alternate.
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
from functools import partial
from pathlib import Path
from typing import Any

from product import STAGES, peak_memory, train

from rllib_lite import load_config
from rllib_lite.cluster.embedded import usable_cores

OURS, SB3, SBX, RLLIB, CORES = "rllib-lite", "Stable-Baselines3", "SBX", "RLlib", usable_cores()
CHEETAH = (
    "halfcheetah-ppo",
    "iterations=40",
    "algorithm.center_rewards=false",
    "evaluation={every: null, final_episodes: 4}",
)
ACROBOT = ("cartpole-wide", "env.id=Acrobot-v1", f"rollout.workers={min(CORES, 8)}")
PLAIN_DQN = (  # As the peers compute it.
    "cartpole-dqn",
    "model.normalize_observations=false",
    "algorithm.huber_delta=1",
    "algorithm.normalize_rewards=false",
    "algorithm.learning_rate_schedule=constant",
)
WORKLOADS = {  # The config, and the ratio wanted to each peer.
    "wide": (("cartpole-wide",), {SB3: 8, SBX: 1, RLLIB: 6}),
    "narrow": (("cartpole-narrow",), {SB3: 6, SBX: 1}),
    "halfcheetah": (CHEETAH, {SB3: 3}),
    "acrobot": (ACROBOT, {SB3: 2}),
    "busy": (("cartpole-wide",), {SB3: 5}),
    "sac": (("pendulum-sac", "iterations=100", "evaluation.every=null"), {SB3: 2, SBX: 1}),
    "dqn": ((*PLAIN_DQN, "evaluation.every=null"), {SB3: 2, SBX: 1}),
    "pong": (("pong-ppo", "iterations=98", "evaluation.final_episodes=2"), {SB3: 1}),
    "recurrent": (("cartpole-novel-lstm",), {SB3: 1}),
}
# Reported on lines of their own, and not held to the targets.
VARIANTS: dict[str, dict[str, str]] = {}
if importlib.util.find_spec("envpool"):
    VARIANTS["acrobot"] = {"on EnvPool": "env.backend=envpool"}
PEERS = {  # The script, and the choices of threads and of worker processes.
    SB3: ("peer_sb3.py", sorted({(1,), (CORES,)})),  # SubprocVecEnv needs a process for each copy.
    SBX: ("peer_sb3.py", [(CORES, "sbx")]),
    RLLIB: ("peer_rllib.py", sorted({(1, 0), (CORES, 0), (1, CORES), (CORES, CORES)})),
}
Run = dict[str, Any]


def peer(python: str, name: str, choice: Sequence[object], *config: str) -> Run:
    script = Path(__file__).with_name(PEERS[name][0])
    command = [python, script, load_config(*config).model_dump_json(), *map(str, choice)]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    facts = json.loads(done.stdout.splitlines()[-1])
    return facts | {"command_seconds": time.perf_counter() - started}


def speed(run: Run) -> float:
    return run["env_steps"] / run["train_seconds"]


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def learns_as_well(ours: list[Run], theirs: list[Run]) -> bool:
    """Whether our median return is within a tenth of the peer's, or above it."""
    own, other = (statistics.median(run["eval_return"] for run in runs) for runs in (ours, theirs))
    return own >= other - abs(other) / 10


@contextlib.contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def measure(python: str, workload: str, count: int) -> dict[str, list[Run]]:
    config, targets = WORKLOADS[workload]
    contenders: dict[str, Callable[..., Run]] = {OURS: train}
    for name, change in VARIANTS.get(workload, {}).items():
        contenders[f"{OURS} {name}"] = lambda *given, change=change: train(*given, change)
    short = f"iterations={max(load_config(*config).iterations // 8, 1)}"
    for name in targets:
        choices = PEERS[name][1]
        trials = {
            c: speed(peer(python, name, c, *config, short)) if choices[1:] else 0 for c in choices
        }
        print(f"{workload}, {name}: steps/s by (threads, workers):", trials, file=sys.stderr)
        contenders[name] = partial(peer, python, name, max(trials, key=trials.__getitem__))
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for seed in range(count):
        for name, contender in contenders.items():
            with peak_memory() as peak:
                run = contender(*config, f"seed={seed}", "learner.device=cpu")
            runs[name].append(run | {"peak_bytes": peak[0]})
    return runs


def report(workload: str, runs: dict[str, list[Run]]) -> bool:
    print(f"\n| {workload} | steps/s | ratio of ours | final returns | peak memory | command |")
    print("|---|---|---|---|---|---|")
    met, targets = True, WORKLOADS[workload][1]
    for name, own in runs.items():
        ratios = [speed(one) / speed(other) for one, other in zip(runs[OURS], own, strict=True)]
        met &= statistics.median(ratios) >= targets.get(name, 0)
        met &= name not in targets or learns_as_well(runs[OURS], own)
        cells = (
            spread([speed(run) for run in own], ",.0f"),
            spread(ratios, ".1f") if name in targets else "",
            ", ".join(f"{run['eval_return']:.0f}" for run in own),
            f"{max(run['peak_bytes'] for run in own) / 2**20:,.0f} MiB",
            f"{statistics.median(run['command_seconds'] for run in own):.0f} s",
        )
        print("|", " | ".join((name, *cells)), "|")
    lines = [line for run in runs[OURS] for line in run["metrics"]]
    total = sum(line["seconds"] for line in lines)
    shares = {stage: sum(line[f"{stage}_seconds"] for line in lines) / total for stage in STAGES}
    shares["Prefect and the journal"] = 1 - sum(shares.values())
    print("\nOur time:", ", ".join(f"{s} {share:.0%}" for s, share in shares.items()), flush=True)
    print(
        f"On disk: {max(run['bytes'] / run['env_steps'] for run in runs[OURS]):,.0f} bytes a step"
    )
    peaks = {name: max(run["peak_bytes"] for run in own) for name, own in runs.items()}
    return met and peaks[OURS] < peaks.get(RLLIB, float("inf"))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has peers.txt")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS][:7])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file for every run's figures")
    options, results, met = parser.parse_args(), {}, True
    for workload in options.workloads:
        with one_core_busy() if workload == "busy" else contextlib.nullcontext():
            results[workload] = measure(options.peer_python, workload, options.runs)
        met &= report(workload, results[workload])
        if options.json:
            options.json.write_text(json.dumps(results))
    return met


if __name__ == "__main__":
    sys.exit(not main())
