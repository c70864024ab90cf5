"""Do the recipes learn? Prints the table in docs/results.md, and fails if a target is missed."""

import statistics
import sys

from product import train

SEEDS = (0, 1, 2)
TARGETS = {  # The return to reach, and the most steps to reach it in.
    "cartpole-ppo": (475, 100_000),
    "acrobot-ppo": (-90, 500_000),
    "pendulum-ppo": (-200, 100_000),
    "lunarlander-ppo": (220, 1_000_000),
}


def main(recipes: list[str]) -> bool:
    print("| recipe | steps | seeds 0, 1, 2 | median | target | training time |")
    print("|---|---|---|---|---|---|")
    all_met = True
    for recipe in recipes:
        target, budget = TARGETS[recipe]
        runs = [train(recipe, f"seed={seed}", "evaluation.final_episodes=100") for seed in SEEDS]
        returns, steps = [run["eval_return"] for run in runs], max(run["env_steps"] for run in runs)
        median = statistics.median(returns)
        seconds = statistics.median(run["train_seconds"] for run in runs)
        all_met &= (met := median >= target and steps <= budget)
        print(
            f"| `{recipe}` | {steps:,} | {', '.join(f'{value:.1f}' for value in returns)} "
            f"| {median:.1f} | {target}{'' if met else ', MISSED'} | {seconds:.0f} s |",
            flush=True,
        )
    return all_met


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(TARGETS)))
