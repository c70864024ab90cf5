"""The time that entering a run in the UI's ranking adds to it, with 1,000 runs stored.

It is shown beside the same with no other run stored. The runs are spread over 2 or 20 environments.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from uuid import UUID, uuid4

_RUNS = 1000
_REPEATS = 5


def measure(folder: Path, environments: int) -> tuple[float, float]:
    """The median seconds for entering one run in an empty ranking, and in one of 1,000 runs."""
    from prefect import get_client
    from prefect.settings import PREFECT_HOME, temporary_settings

    from rllib_lite import load_config
    from rllib_lite.flows import prefect_server, train
    from rllib_lite.hosting.pages import ranking
    from rllib_lite.hosting.pages.page import Page
    from rllib_lite.hosting.pages.training import enter_in_ranking
    from rllib_lite.storage.history import History

    database = f"sqlite+aiosqlite:///{folder}/prefect.db"
    settings = {PREFECT_HOME: folder, "server.database.connection_url": database}
    with temporary_settings(settings), prefect_server(), get_client(sync_client=True) as client:
        state = train(
            load_config("cartpole-ppo", "iterations=2"), folder / "run", return_state=True
        )
        flow_run_id: UUID = state.state_details.flow_run_id
        history = History.of(folder / "run")

        def seconds_to_enter() -> float:
            page = Page(client, flow_run_id)
            started = time.perf_counter()
            enter_in_ranking(page, history)
            return time.perf_counter() - started

        alone = statistics.median(seconds_to_enter() for _ in range(_REPEATS))
        entry = next(iter(ranking.stored_entries(client).values()))
        for number in range(_RUNS):
            other = entry.copy()
            other["flow_run_id"] = str(client.create_flow_run(train, name=f"run-{number}").id)
            other["summary_id"] = str(uuid4())
            other["run_dir"] = f"runs/{number}"
            other["task"] = f"Environment-{number % environments}"
            other["score"] = number * 37 % 500
            other["seed"] = number % 5
            other["settings"] = entry["settings"] | {"algorithm.learning_rate": f"{number // 5}e-5"}
            ranking.add_entry(client, other)
        time.sleep(10)  # The server is still recording the events of all that.
        return alone, statistics.median(seconds_to_enter() for _ in range(_REPEATS))


def main() -> None:
    """Print the table, and fail if an entry takes a second."""
    os.environ["PREFECT_LOGGING_LEVEL"] = "WARNING"
    print("| environments | with no other run | with 1,000 | target |\n|---|---|---|---|")
    slowest = 0.0
    for environments in (2, 20):
        with tempfile.TemporaryDirectory() as folder:
            alone, among_many = measure(Path(folder), environments)
        print(f"| {environments} | {alone:.2f} s | {among_many:.2f} s | under 1 s |", flush=True)
        slowest = max(slowest, among_many)
    sys.exit(slowest >= 1)


if __name__ == "__main__":
    main()
