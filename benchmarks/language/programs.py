"""What training through the endpoint costs. Prints the figures in docs/results.md.

`lookup` trains the lookup task as a recipe and as a program. `waits` times collections of 64
programs that wait between their calls, with and without exactness.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from product import train

EXAMPLE = str(Path(__file__).parents[2] / "examples/programs/tool_loop.yaml")


def lookup() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        start = f"{folder}/run"
        train("lookup-warmup", measure=lambda run: shutil.copytree(run["run_dir"], start))
        recipe = train("lookup-llm", "--from", start)
        program = train(EXAMPLE, "--from", start)
    for name, run in (("lookup-llm", recipe), ("as a program", program)):
        print(f"{name}: {run['eval_success']:.0%} held out after {run['command_seconds']:.0f} s")
    ratio = program["command_seconds"] / recipe["command_seconds"]
    print(f"the program takes {ratio:.2f} times as long", flush=True)
    return ratio <= 1.3 and program["eval_success"] >= recipe["eval_success"]


def collection_seconds(problems: str, is_exact: bool) -> float:
    """The median time of a collection, less the first, in which libraries are still imported."""
    run = train(
        EXAMPLE,
        "iterations=4",
        f"env.problems=program_workloads:{problems}",
        "env.kwargs.function=program_workloads:three_calls",
        "env.kwargs.reward=program_workloads:reward",
        "rollout.groups=8",
        "language.max_new_tokens=2",
        f"language.program.exact={is_exact}",
        "evaluation={final_episodes: 1}",
    )
    seconds = statistics.median(line["collect_seconds"] for line in run["metrics"][1:])
    print(f"{problems}, exact={is_exact}: {seconds:.1f} s a collection", flush=True)
    return seconds


def waits() -> bool:
    without = collection_seconds("without_waits", is_exact=True)
    added = collection_seconds("even_waits", is_exact=True) - without
    print(f"two waits of 0.5 s in each of 64 programs add {added:.1f} s")
    collection_seconds("uneven_waits", is_exact=True)
    collection_seconds("uneven_waits", is_exact=False)
    collection_seconds("without_waits", is_exact=False)
    return added < 3


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (lookup, waits)}
    met = [tasks[name]() for name in sys.argv[1:] or tasks]
    sys.exit(not all(met))
