"""The training flow.

provision -> [ collect -> persist -> filter -> train ] each iteration -> evaluate -> release

With `dynamics`, fit and imagine come before train.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prefect.states import Cancelled

from rllib_lite.config import Config, load_config
from rllib_lite.flows.hosting import hosted_flow
from rllib_lite.flows.server import prefect_server
from rllib_lite.flows.supervision import Cancellation, supervised
from rllib_lite.runtime.outcome import Outcome
from rllib_lite.runtime.records import Collected, Summary
from rllib_lite.runtime.run import PathLike, Run, open_run
from rllib_lite.tasks import stages as tasks
from rllib_lite.tasks.page import run_page

Iteration = Callable[[Run], Outcome]


@contextlib.contextmanager
def _prepared(config: Config | str, run_dir: Path | None, from_run: Path | None) -> Iterator[None]:
    """Refuse bad input before anything slow starts, then start Prefect and Ray side by side."""
    with (
        open_run(load_config(config), run_dir, from_run) as run,
        prefect_server(meanwhile=None if run.is_over else run.crew.provision),
    ):
        yield


def run_name(config: Config) -> str:
    return f"{config.name}-seed-{config.seed}"


@hosted_flow(_prepared, lambda parameters: run_name(load_config(parameters["config"])))
def train(
    config: Config | str, run_dir: Path | None = None, from_run: Path | None = None
) -> Summary:
    """Train `config` in `run_dir`, or continue the run that is there. Returns its summary.

    `config` may also name a recipe or a file. A new run starts from the weights of `from_run`.
    """
    return run_training(config, run_dir, from_run)


def run_training(
    config: Config | str,
    run_dir: PathLike | None = None,
    from_run: PathLike | None = None,
    *,
    iteration: Iteration | None = None,
) -> Summary:
    """The body of `train`, for a flow of your own to return.

    `iteration` replaces the stages from collect to train. Provisioning, resuming, evaluation,
    the flow run's page and the release of the cluster stay as they are.
    """
    with open_run(load_config(config), run_dir, from_run) as run, run_page(run):
        try:
            if not run.is_over:
                with supervised(run):
                    _train(run, tasks.retried_as(run.config.faults), iteration)
        except Cancellation:
            return Cancelled(message="Start it again to continue the run.")  # type: ignore[return-value]
        return run.summary()


def _train(run: Run, stages: Any, own: Iteration | None) -> None:
    evaluation = None
    try:
        stages.provision(run)
        while evaluation is None:
            with run.mending():
                if run.store.progress is None:
                    run.begin(stages.initialize(run))
                elif run.has_iterations_left and run.quick and not own:
                    tasks.block(run, iterate)
                elif run.has_iterations_left:
                    iterate(run, stages, own)
                else:
                    last, episodes = run.checkpoint, run.final_episodes
                    evaluation = stages.evaluate(run, last.iteration, last.state, episodes)
        run.finish(evaluation)
    finally:
        tasks.release(run, gently=evaluation is not None)
    tasks.report(run)


def iterate(run: Run, stages: Any, own: Iteration | None = None) -> None:
    """One iteration. `stages` holds the stage tasks or, inside a block, the plain functions."""
    run.start_clock()
    iteration, evaluation = run.checkpoint.next_iteration, None
    outcome = own(run) if own else _collect_and_train(run, stages)
    if run.evaluates_after(iteration):
        with run.off_the_clock():
            episodes = run.config.evaluation.episodes
            evaluation = stages.evaluate(run, iteration, outcome.trained.state, episodes)
    # While this iteration is flushed and recorded. A run may stop after one that was skipped.
    if not (own or outcome.selection.why_empty):
        run.collect_ahead(outcome.collected, state=outcome.trained.state)
    run.commit(outcome, evaluation)


def _collect_and_train(run: Run, stages: Any) -> Outcome:
    checkpoint = run.checkpoint
    collected: list[Collected] = []
    persisted, selection = [], None
    while selection is None or not selection.enough:
        collected.append(stages.collect(run, checkpoint, round=len(collected)))
        persisted.append(stages.persist(run, collected[-1]))
        batches = [stored.batch for stored in persisted]
        selection = stages.filter(run, checkpoint.next_iteration, batches)
    if run.config.rollout.overlap and not selection.why_empty:
        run.collect_ahead(collected)
    fitted = imagined = None
    if dynamics := run.config.dynamics:
        fitted = stages.fit(run, checkpoint, batches)
        checkpoint = checkpoint.model_copy(update={"state": fitted.state})
        if dynamics.train_policy_on == "imagined":
            imagined = stages.imagine(run, checkpoint, batches)
            batches = [imagined.batch]
        elif dynamics.train_policy_on == "nothing":
            batches = []
    trained = stages.train(run, checkpoint, batches, selection)
    return Outcome(collected, persisted, selection, trained, fitted, imagined)
