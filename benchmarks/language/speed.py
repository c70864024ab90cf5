"""The whole flow beside TRL's GRPOTrainer, per iteration. First iterations are left out."""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

import llm_workloads as work
from product import peak_memory, train

HERE = Path(__file__).parent


def ours(workload: str, iterations: int, *overrides: str) -> dict[str, list[float]]:
    size, new_tokens = work.WORKLOADS[workload]
    run = train(
        "countdown-llm",
        f"iterations={iterations}",
        "env={id: rllib_lite.envs.text.prompts:Prompts, problems: llm_workloads:problems}",
        "env.kwargs.reward=llm_workloads:reward",
        f"rollout={{mode: groups, groups: {work.GROUPS}, group_size: {size}, envs: 64}}",
        f"language={{model: {work.MODEL}, max_turns: 1, max_new_tokens: {new_tokens}}}",
        f"algorithm.learning_rate={work.LEARNING_RATE}",
        "algorithm.minibatch_size=100000",
        "learner.device=cpu",
        "evaluation.final_episodes=1",
        *overrides,
    )
    names = "seconds", "answer_tokens", "collect_seconds"
    return {name: [line[name] for line in run["metrics"][1:]] for name in names}


def waiting_for_rewards() -> float:
    """How much longer a collection takes if each of its 64 rewards waits for 0.5 s."""
    quick, slow = (
        statistics.median(
            ours("short", 3, f"env.kwargs.reward=llm_workloads:{name}")["collect_seconds"]
        )
        for name in ("reward", "slow_reward")
    )
    return slow - quick


def theirs(python: str, workload: str, iterations: int) -> dict[str, list[float]]:
    command = [python, str(HERE / "peer_trl.py"), workload, str(iterations)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has peers.txt")
    parser.add_argument("--iterations", type=int, default=3)
    options = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    print("| answers | trainer | seconds an iteration | tokens an answer | peak memory | ratio |")
    print("|---|---|---|---|---|---|")
    for workload in work.WORKLOADS:
        with peak_memory() as their_peak:
            peer = theirs(options.peer_python, workload, options.iterations)
        with peak_memory() as our_peak:
            own = ours(workload, options.iterations)
        for name, run, peak in (("TRL", peer, their_peak), ("rllib-lite", own, our_peak)):
            ratio = statistics.median(peer["seconds"]) / statistics.median(run["seconds"])
            print(
                f"| {workload} | {name} | {', '.join(f'{x:.1f}' for x in run['seconds'])} "
                f"| {statistics.mean(run['answer_tokens']):.1f} | {peak[0] / 2**30:.1f} GiB "
                f"| {ratio:.1f} |",
                flush=True,
            )
    print(f"64 rewards of 0.5 s add {waiting_for_rewards():.2f} s to a collection")


if __name__ == "__main__":
    main()
