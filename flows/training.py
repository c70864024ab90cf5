"""The training flow, which runs the stages of `pipeline/` as Prefect tasks until the run is over.

provision -> [ produce -> train -> commit ] each iteration -> evaluate -> judge -> release
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rllib_lite.config import Config, load_config
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.server import any_server
from rllib_lite.hosting.supervision import Cancellation, cancelled, completed, supervised
from rllib_lite.pipeline.loop import Iteration, advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.run import Run
from rllib_lite.reports.notebook import shown_in_notebook
from rllib_lite.storage.places import Location
from rllib_lite.storage.records import Summary
from rllib_lite.tasks import stages as tasks
from rllib_lite.tasks.head_start import HeadStart
from rllib_lite.tasks.page import RunPage


def _train(run: Run, head_start: HeadStart, custom_iteration: Iteration | None) -> None:
    """The training loop. Quick iterations share a task, unless the user supplies the iteration."""
    as_tasks = tasks.AsTasks(run.config.faults)
    try:
        tasks.provision(run.workers)
        head_start.record()
        while not run.is_over:
            if run.is_quick and not custom_iteration:
                tasks.block(run)
            else:
                advance(run, as_tasks, custom_iteration)
    finally:
        tasks.release(run.workers, gently=run.is_over)
    tasks.report(run)


def _supervised(
    run: Run, head_start: HeadStart | None = None, custom_iteration: Iteration | None = None
) -> Any:
    """Train `run` as the whole of a flow run, and return the state Completed with its summary."""
    head_start = head_start or HeadStart(run)
    with shown_in_notebook(run), RunPage(run, head_start.metrics) as page:
        if not run.is_over:
            with supervised(run):
                _train(run, head_start, custom_iteration)
    return completed(page.summary, page.headline)


@contextlib.contextmanager
def _prepared(
    config: Config | str, run_dir: Location | None, from_run: Location | None
) -> Iterator[Callable[[], Summary]]:
    """Refuse bad input before anything slow starts, then train while Prefect starts."""
    with (
        open_run(load_config(config), run_dir, from_run) as run,
        HeadStart(run) as head_start,
        any_server(None, meanwhile=head_start.train),
    ):
        yield partial(_supervised, run, head_start)


def run_name(config: Config) -> str:
    """The name of the flow run that trains `config`."""
    return f"{config.name}-seed-{config.seed}"


@hosted_flow(_prepared, lambda parameters: run_name(load_config(parameters["config"])))
def train(
    config: Config | str, run_dir: Path | str | None = None, from_run: Path | str | None = None
) -> Summary:
    """Train `config` in `run_dir`, or continue the run that is there. Returns its summary.

    `config` may also name a recipe or a file. A new run starts from the weights of `from_run`.
    """
    return train_to_completion(config, run_dir, from_run)


def train_to_completion(
    config: Config | str,
    run_dir: Location | None,
    from_run: Location | None,
    iteration: Iteration | None = None,
) -> Any:
    """Open the run and train it. Returns the state Completed, which holds its summary."""
    with open_run(load_config(config), run_dir, from_run) as run:
        return _supervised(run, custom_iteration=iteration)


def run_training(
    config: Config | str,
    run_dir: Location | None = None,
    from_run: Location | None = None,
    *,
    iteration: Iteration | None = None,
) -> Summary:
    """The body of `train`, for a flow of your own to return.

    `iteration` replaces the stages from collect to train. Provisioning, resuming, evaluation,
    the flow run's page and the release of the cluster stay as they are.
    """
    try:
        return train_to_completion(config, run_dir, from_run, iteration).data
    except Cancellation:
        return cancelled()


def train_open_run(
    run: Run,
    from_run: Location | None = None,
    name: str | None = None,
    head_start: HeadStart | None = None,
) -> Summary:
    """The flow `train`, for a caller who has opened the run and has a server.

    `from_run` is only shown among the flow run's parameters. `name` replaces the flow run's name.
    `head_start` is what the run has done while the server was starting.
    """
    # A function, since Prefect takes a plain name for a template.
    flow = train.with_options(flow_run_name=lambda: name) if name else train
    call_flow = flow.doing(partial(_supervised, run, head_start))
    return call_flow(run.config, str(run.storage.root), str(from_run) if from_run else None)
