"""A custom flow: rllib-lite's stages, with an audit of each batch before it is trained on.

`python audited.py` runs it.
"""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from prefect import flow, task

from rllib_lite import tasks
from rllib_lite.flows import prefect_server, run_training


@task
def audit(batch: Path, most_heating: float) -> None:
    """Fail if the heater is on in more than the share `most_heating` of the batch's steps."""
    table = pa.ipc.open_file(batch).read_all()
    actions = pc.list_flatten(table["action"])
    share = pc.mean(actions).as_py()
    if share > most_heating:
        raise ValueError(f"the heater is on {share:.0%} of the time in {batch.name}")


@flow
def audited_training(config: str, run_dir: Path, most_heating: float = 0.9) -> Any:
    """Train as `rllib-lite train` does, but audit each batch between storing and filtering it."""

    def iteration(run: tasks.Run) -> tasks.Outcome:
        collected = tasks.collect(run, run.checkpoint)
        persisted = tasks.persist(run, collected)
        audit(run.path(persisted.batch), most_heating)
        selection = tasks.filter(run, collected.iteration, [persisted.batch])
        trained = tasks.train(run, run.checkpoint, [persisted.batch], selection)
        return tasks.Outcome([collected], [persisted], selection, trained)

    return run_training(config, run_dir, iteration=iteration)


if __name__ == "__main__":
    with prefect_server():
        print(audited_training("thermostat.yaml", Path("runs/audited")))
