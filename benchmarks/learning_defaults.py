"""Do the defaults learn? Each run is given `env.id`, and at most an algorithm and a baseline.

It prints a row for each problem, and fails if a target is missed.
"""

import statistics
import sys
from dataclasses import dataclass

from product import train

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Problem:
    env: str
    algorithm: str = "ppo"
    least_return: float | None = None
    """For the median over the seeds."""

    @property
    def rule(self) -> str | None:
        """Each of the business examples has one, which most seeds must clearly beat."""
        module, colon, _ = self.env.partition(":")
        return f"{module}:rule" if colon else None


PROBLEMS = {
    "battery": Problem("battery:Battery", least_return=900),
    "inventory": Problem("inventory:Inventory", least_return=385_000),
    "cold-store": Problem("cold_store:ColdStore"),
    "seats": Problem("seats:Seats"),
    "cartpole": Problem("CartPole-v1", least_return=475),
    "pendulum": Problem("Pendulum-v1", least_return=-200),
    "acrobot": Problem("Acrobot-v1", least_return=-100),
    "battery-sac": Problem("battery:Battery", "sac"),
    "inventory-dqn": Problem("inventory:Inventory", "dqn"),
}


def meets_its_target(problem: Problem) -> bool:
    """Train each seed, and print the problem's row."""
    overrides = [f"env.id={problem.env}", f"algorithm.type={problem.algorithm}"]
    if problem.rule:
        overrides.append(f"evaluation.baseline={problem.rule}")
    runs = [train(*overrides, f"seed={seed}") for seed in SEEDS]
    returns = [run["eval_return"] for run in runs]

    is_met = True
    target = ""
    if problem.least_return is not None:
        is_met = statistics.median(returns) >= problem.least_return
        target = f"≥ {problem.least_return:,}"
    against_rule = ""
    if problem.rule:
        compared = [run["compared_with"]["baseline"] for run in runs]
        wins = sum(one["result"] == "better" for one in compared)
        is_met = is_met and 2 * wins > len(SEEDS)
        score = statistics.mean(one["score"] for one in compared)
        against_rule = f"{score:,.0f}; `better` in {wins} of {len(SEEDS)}"

    cells = (
        f"`{problem.env}`",
        problem.algorithm.upper(),
        f"{runs[0]['env_steps']:,}",
        "; ".join(f"{value:,.0f}" for value in returns),
        target + ("" if is_met else " MISSED"),
        against_rule,
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_met


def main(names: list[str]) -> bool:
    print("| environment | algorithm | steps | seeds 0, 1, 2 | target for the median | the rule |")
    print("|---|---|---|---|---|---|")
    results = [meets_its_target(PROBLEMS[name]) for name in names]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(PROBLEMS)))
