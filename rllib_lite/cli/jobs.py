"""The commands that look after many runs: serve, retrain, rollback, sweep and tune.

Each checks its input before it imports Prefect, so that a mistake is reported at once.
"""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from rllib_lite.cli.arguments import Json, Overrides, RecipeOrFile, config_from
from rllib_lite.cli.printing import history_text, schedule_text, search_text, sweep_text, tick_text
from rllib_lite.cli.progress import showing_runs
from rllib_lite.cli.terminal import running_flow, terminal
from rllib_lite.config.schedules import check_comparable, load_schedules, promotion
from rllib_lite.errors import InputError
from rllib_lite.hosting.embedded_server import launched_early
from rllib_lite.storage.places import RUNS_VARIABLE, place, runs_folder


def serve(
    schedules_file: Annotated[
        Path | None,
        typer.Argument(metavar="[SCHEDULES_FILE]", help="Retraining jobs, and when each runs."),
    ] = None,
    runs_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The runs folder. By default runs/.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help="By default 4200, or any if that is taken.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Flow runs at a time.")] = 1,
) -> None:
    """Start the Prefect UI, and run what is started there or is on a schedule."""
    with terminal(as_json=False) as out:
        schedules = load_schedules(schedules_file) if schedules_file else []
        folder = place(runs_dir or runs_folder()).absolute()
        if folder.is_file():
            raise InputError(f"{folder} is a file; give a folder as --runs-dir")
        os.environ[RUNS_VARIABLE] = str(folder)
        with contextlib.ExitStack() as stack:
            with out.waiting("starting Prefect"):
                from rllib_lite.flows import deployments
                from rllib_lite.hosting import scheduling, serving
                from rllib_lite.hosting.server import server_with_ui

                scheduled = [scheduling.prefect_schedule(schedule) for schedule in schedules]
                address, password_file = stack.enter_context(server_with_ui(port))

            def print_welcome() -> None:
                out.print(f"Prefect UI   {address}")
                if password_file:
                    out.print(f"password     the line in {password_file}")
                out.print(f"runs folder  {folder}")
                out.print("deployments  train, evaluate, retrain, sweep, tune")
                for schedule in schedules:
                    out.print(f"schedule     {schedule_text(schedule)}")
                out.say("Ctrl-C stops it all. An unfinished run continues on Retry.")

            stack.enter_context(showing_runs(out))
            serving.serve(deployments.ALL, scheduled, limit, print_welcome)
        out.say("Stopped.")


def retrain(
    source: RecipeOrFile,
    overrides: Overrides = None,
    job_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds the champion. By default runs/NAME-job."),
    ] = None,
    confidence: Annotated[
        float, typer.Option(help="How sure it must be that the candidate is better.")
    ] = 0.95,
    skip_unchanged: Annotated[
        bool,
        typer.Option("--skip-unchanged", help="Do nothing if config, code and data are as before."),
    ] = False,
    from_champion: Annotated[
        bool, typer.Option(help="Start from the champion's weights, or from new ones.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Train one candidate from the champion now, and promote it if it is better."""
    with terminal(as_json) as out:
        config = config_from(source, overrides)
        check_comparable(config)
        promotion(confidence=confidence)  # Raises if it is out of range.
        folder = str(place(job_dir or runs_folder() / f"{config.name}-job"))
        out.on_interrupt = "The same command continues the candidate."
        with launched_early() as server, showing_runs(out), running_flow(server):
            from rllib_lite import flows

            tick = flows.retrain(config, folder, confidence, skip_unchanged, from_champion)
        out.result(tick, tick_text)


def rollback(
    job_dir: Annotated[Path, typer.Argument(metavar="JOB_DIR", help="A retraining job's folder.")],
    to: Annotated[
        int | None,
        typer.Option(metavar="TICK", help="By default the champion before the present one."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make an earlier champion the champion again."""
    with terminal(as_json) as out:
        from rllib_lite.jobs.champions import Job

        job = Job.of(job_dir)
        job.roll_back(to)
        out.result(job.summary(), history_text)


def sweep(
    source: RecipeOrFile,
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=[A,B]", help="A setting and its values. May be repeated."),
    ] = None,
    seeds: Annotated[
        str, typer.Option(metavar="A,B", help="Every combination runs with each.")
    ] = "0,1,2",
    sweep_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds the runs. By default runs/NAME-sweep."),
    ] = None,
    as_json: Json = False,
    parallel: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most runs at a time, on one cluster.")
    ] = 1,
) -> None:
    """Train a grid of settings with several seeds. The same command again continues it."""
    with terminal(as_json) as out:
        from rllib_lite.jobs.sweeps import parse_grid, points_of

        config = config_from(source, overrides)
        grid_values = parse_grid(grid or ())
        seed_numbers = _parse_seeds(seeds)
        points_of(config, grid_values, seed_numbers)  # Raises if the grid is bad.
        folder = str(place(sweep_dir)) if sweep_dir else None
        out.on_interrupt = "The same command continues the sweep."
        with launched_early() as server, showing_runs(out), running_flow(server):
            from rllib_lite import flows

            result = flows.sweep(config, grid_values, seed_numbers, folder, parallel)
        out.result(result, sweep_text)
    raise typer.Exit(1 if result["failed"] else 0)


def tune(
    source: RecipeOrFile,
    overrides: Overrides = None,
    space: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=RANGE",
            help="A setting with log(A,B), linear(A,B) or a list. May be repeated. By default, "
            "the algorithm's own space.",
        ),
    ] = None,
    trials: Annotated[
        int, typer.Option(metavar="N", help="How many to try. Raise it to extend a search.")
    ] = 30,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="M", help="Begin no more trials once it would take longer."),
    ] = None,
    tune_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds the search. By default runs/NAME-tune."),
    ] = None,
    parallel: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most runs at a time. It changes no trial.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """Search for better settings, and confirm the winner. The same command again continues it."""
    with terminal(as_json) as out:
        from rllib_lite.jobs.tuning.folder import tune_folder, tune_storage
        from rllib_lite.jobs.tuning.search import Budget, check_search
        from rllib_lite.jobs.tuning.space import space_of, split_lines

        config = config_from(source, overrides)
        check_search(config, Budget(trials, parallel, minutes))
        ranges: dict[str, str | list[object]] = dict(split_lines(space or ()))
        checked_space = space_of(config, ranges)
        folder = tune_folder(config, checked_space, tune_dir)
        tune_storage(folder, config, checked_space)  # Raises if the folder holds something else.
        out.on_interrupt = "The same command continues the search."
        with launched_early() as server, showing_runs(out), running_flow(server):
            from rllib_lite import flows

            result = flows.tune(config, ranges, trials, str(folder), parallel, minutes)
        out.result(result, search_text)


def _parse_seeds(text: str) -> tuple[int, ...]:
    """Read "0,1,2" or "[0, 1, 2]"."""
    try:
        return tuple(int(seed) for seed in text.strip("[]").split(","))
    except ValueError:
        raise InputError(f"--seeds is {text}; give whole numbers, such as 0,1,2") from None
