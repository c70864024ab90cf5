"""Does the group filter help where groups differ widely in their variance?

Prints the table in docs/results.md. Both arms play the same episodes in an iteration, and their
runs alternate, so that a drifting machine slows them alike. Times leave evaluation out.
"""

import itertools
import statistics
from typing import Any

from product import train

ARMS = {
    "off": "filter=null",
    "top_p 0.9": "filter={metric: reward_variance, strategy: top_p, ratio: 0.9}",
}
SEEDS, GOAL = (0, 1, 2), 0.7


def row(run: dict[str, Any]) -> list[str]:
    lines = run["metrics"]
    episodes, seconds = (
        [*itertools.accumulate(line[name] for line in lines)] for name in ("episodes", "seconds")
    )
    scores = [(at, s) for at, line in enumerate(lines) if (s := line["eval_success"]) is not None]
    reached = next((at for at, score in scores if score >= GOAL), None)
    return [
        f"{statistics.mean(line['variance_ratio'] for line in lines):.2f}",
        f"{statistics.mean(line.get('kept_ratio', 1) for line in lines):.0%}",
        "never" if reached is None else f"{episodes[reached]:,}",
        "never" if reached is None else f"{seconds[reached]:.0f} s",
        f"{statistics.mean(score for _, score in scores):.0%}",
        f"{run['eval_success']:.0%}",
        f"{seconds[-1]:.0f} s",
    ]


if __name__ == "__main__":
    print(
        f"| filter | seed | variance ratio | groups kept | episodes to {GOAL:.0%} | time to it "
        "| mean of evaluations | at the end | training |\n" + "|---" * 9 + "|"
    )
    for seed, (name, setting) in itertools.product(SEEDS, ARMS.items()):
        run = train("frozenlake-llm", setting, f"seed={seed}", "evaluation.every=2")
        print("", name, seed, *row(run), "", sep=" | ", flush=True)
