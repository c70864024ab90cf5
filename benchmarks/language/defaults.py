"""Do a language run's defaults learn? Each run is given a model, problems and a reward.

Arguments with `=` are overrides, for trying other settings. Others name the tasks to run.
"""

import sys

from product import train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {"tickets": "names_the_team", "sums": "sum_score"}
MOST_SECONDS = 15 * 60


def meets_its_target(task: str, overrides: list[str]) -> bool:
    """Train once, and print the task's row."""
    run = train(
        f"language.model={MODEL}",
        f"env.problems=user_tasks:{task}",
        f"env.kwargs.reward=user_tasks:{TASKS[task]}",
        *overrides,
    )
    start = run["compared_with"]["start"]
    low, high = start["difference_interval"]
    cells = (
        task,
        f"{start['score']:.2f}",
        f"{run['eval_return']:.2f}",
        f"`{start['result']}`, {low:+.2f} to {high:+.2f}",
        f"{run['command_seconds'] / 60:.1f}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return start["result"] == "better" and run["command_seconds"] < MOST_SECONDS


if __name__ == "__main__":
    overrides = [argument for argument in sys.argv[1:] if "=" in argument]
    names = [argument for argument in sys.argv[1:] if "=" not in argument] or list(TASKS)
    print(
        "| task | start | end | verdict, with its 95% interval | minutes |\n|---|---|---|---|---|"
    )
    results = [meets_its_target(name, overrides) for name in names]
    sys.exit(not all(results))
