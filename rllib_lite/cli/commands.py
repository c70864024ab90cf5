"""The Typer app, with the commands that train a run or use its results, and `recipes`.

Each command imports torch, Ray and Prefect late, so that help and config errors come at once.
"""

import contextlib
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rllib_lite.cli.arguments import (
    Best,
    CheckpointName,
    Force,
    Json,
    Overrides,
    RecipeOrFile,
    RunDir,
    config_from,
)
from rllib_lite.cli.printing import (
    evaluation_text,
    export_text,
    history_text,
    minari_text,
    plan_text,
    summary_text,
    unpinned_text,
)
from rllib_lite.cli.terminal import Terminal, running_flow, terminal
from rllib_lite.config import Config
from rllib_lite.errors import Error, InputError, did_you_mean
from rllib_lite.hosting.embedded_server import EmbeddedServer, launched_early, may_name_a_server
from rllib_lite.recipes import recipe_paths
from rllib_lite.reports.wording import how_to_train_on
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import HISTORY, JOURNAL
from rllib_lite.storage.places import Place, place, runs_folder
from rllib_lite.storage.retention.pins import checkpoint_choice
from rllib_lite.workers.hosts.child_process import ChildProcess
from rllib_lite.workers.memory import loading

if TYPE_CHECKING:
    from rllib_lite.pipeline.run import Run

app = typer.Typer(
    help="Reinforcement learning as a durable pipeline. Try: rllib-lite train cartpole-grpo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def train(
    source: RecipeOrFile,
    overrides: Overrides = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder or s3://BUCKET/PREFIX. By default under runs/."),
    ] = None,
    from_run: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="RUN_DIR",
            help="Start from this run's last weights, or from a checkpoint's folder.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved config and the plan, and stop.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a policy. The same command again continues the run."""
    with terminal(as_json) as out:
        config = config_from(source, overrides)
        folder = place(run_dir) if run_dir else None
        origin = place(from_run) if from_run else None
        if dry_run:
            _print_plan(out, config, folder, origin)
        else:
            _train(out, config, folder, origin)


def _print_plan(
    out: Terminal, config: Config, run_dir: Place | None, from_run: Place | None
) -> None:
    from rllib_lite.pipeline.checks.dry_run import dry_run
    from rllib_lite.pipeline.folders import default_run_dir

    root = run_dir or default_run_dir(config, from_run)
    plan = dry_run(config, root, from_run, bool(run_dir))
    if may_name_a_server():
        from rllib_lite.hosting.server import check_named_server

        check_named_server()
    out.result(plan, plan_text)


def _train(out: Terminal, config: Config, run_dir: Place | None, from_run: Place | None) -> None:
    # Prefect's server and the worker process load their libraries while the run is being opened.
    may_use_worker_process = config.rollout.workers == config.learner.workers == "auto"
    with (
        ChildProcess() if may_use_worker_process else contextlib.nullcontext() as worker_process,
        launched_early() as server,
    ):
        with loading():
            from rllib_lite.pipeline.opening import open_run

        with open_run(config, run_dir, from_run, launched=worker_process) as run:
            root = run_dir or runs_folder() / run.storage.root.name
            if run.is_over:
                out.say(f"{root} has nothing left to do. {how_to_train_on(run.summary())}")
            else:
                _run_training_flow(out, run, root, from_run, server)
            out.result(run.summary(), summary_text)


def _run_training_flow(
    out: Terminal, run: "Run", root: Place, from_run: Place | None, server: EmbeddedServer | None
) -> None:
    """Train `run` and show its progress. `root` is its folder, as the user would write it."""
    from rllib_lite.cli.progress import showing_progress
    from rllib_lite.storage.history import History

    # This only reads, since after a signal another thread may call it.
    out.on_failure = lambda: History(run.storage).summary()
    out.on_interrupt = f"The same command continues the run in {shlex.quote(str(root))}."
    try:
        with showing_progress(out, run, root):
            if run.workers.placement.in_worker_process:
                run.workers.start()  # It loads the kernels while this process imports Prefect.
            if server and run.workers.placement.suits_head_start:
                server.give_way()
            with loading():
                from rllib_lite.flows.training import train_open_run
                from rllib_lite.tasks.head_start import HeadStart

            with HeadStart(run) as head_start, running_flow(server, head_start.train):
                train_open_run(run, from_run, head_start=head_start)
    except Error:
        raise
    except Exception as error:
        if run.summary()["status"] not in ("finished", "stopped"):
            raise
        out.say(f"warning: the run ended, but Prefect could not record it: {error}")


@app.command()
def show(run_dir: RunDir, as_json: Json = False) -> None:
    """Print where a run stands, or a retraining job's history. Safe while either goes on."""
    with terminal(as_json) as out:
        folder = place(run_dir)
        if (folder / HISTORY).is_file() and not (folder / JOURNAL).is_file():
            from rllib_lite.jobs.champions import Job

            out.result(Job.of(run_dir).summary(), history_text)
            return
        history = History.of(run_dir)
        out.result(history.summary(), summary_text)
        if not as_json and history.config.base_model:
            from rllib_lite.jobs.transcripts import best_and_worst
            from rllib_lite.reports.transcripts import episode_text

            for rank, episode in best_and_worst(history).items():
                out.print(f"\n{episode_text(episode, rank)}")


@app.command()
def evaluate(
    run_dir: RunDir,
    episodes: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Episodes to play. By default 100, or all held-out problems."
        ),
    ] = None,
    problems: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A data set, or a folder. Each problem plays once."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Ray workers, by default as in training. 0 needs no Ray."),
    ] = None,
    best: Best = False,
    video: Annotated[
        bool, typer.Option("--video", help="Save a GIF of the first episode.")
    ] = False,
    as_json: Json = False,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="That of --problems or --data, as cp1251.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="K", help="Sample each problem K times, for pass@k.")
    ] = None,
    checkpoint: CheckpointName = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="LOG", help="Estimate the policy from this log, with no simulator."),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(metavar="YAML", help="The offline.columns of --data. By default the run's."),
    ] = None,
) -> None:
    """Score a run's policy on episodes that training never saw, or estimate it from a log."""
    with terminal(as_json) as out:
        if run_dir.suffix.lower() in (".yaml", ".yml") and not run_dir.is_dir():
            raise InputError(
                f"{run_dir} is a config, and not a run directory. To score its model without "
                f"training it: rllib-lite train {shlex.quote(str(run_dir))} iterations=0"
            )
        History.of(run_dir)  # A mistyped folder need not wait for Prefect's import.
        # `open_evaluation` and the flow take the same arguments.
        request: dict[str, Any] = {
            "run_dir": str(place(run_dir)),
            "episodes": episodes,
            "problems": problems,
            "best": best,
            "workers": workers,
            "video": video,
            "encoding": encoding,
            "samples": samples,
            "checkpoint": checkpoint,
            "data": data,
            "columns": columns,
        }
        from rllib_lite.cli.progress import showing_runs

        with out.waiting("evaluating"), showing_runs(out), launched_early() as server:
            from rllib_lite.jobs.evaluation import open_evaluation

            with (
                open_evaluation(**request) as job,
                running_flow(server, lambda starting: job.workers.provision()),
            ):
                from rllib_lite.flows.evaluation import evaluate, supervised_evaluation

                # The flow records the request, but plays the job that is open already.
                flow = evaluate.doing(partial(supervised_evaluation, job))
                evaluation = flow(**request)
        out.result(evaluation, evaluation_text)


@app.command()
def export(
    run_dir: RunDir,
    path: Annotated[
        Path,
        typer.Argument(metavar="OUT", help="A .onnx or .pt2 file; for a language model, a folder."),
    ],
    best: Best = False,
    as_json: Json = False,
    minari: Annotated[
        bool,
        typer.Option(
            "--minari", help="Write the rollouts, as the Minari data set with the id OUT."
        ),
    ] = False,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a language model's LoRA adapter, for PEFT.")
    ] = False,
    checkpoint: CheckpointName = None,
    force: Force = False,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which one, if the run has trained several.")
    ] = None,
) -> None:
    """Write a run's policy as a program that needs no rllib-lite, or its rollouts for Minari."""
    with terminal(as_json) as out:
        if minari and (best or checkpoint or adapter or policy):
            raise InputError(
                "--best, --checkpoint, --policy and --adapter are of a policy, and --minari writes "
                "rollouts; give one"
            )
        choice = checkpoint_choice(checkpoint, best)
        with out.waiting("exporting"):
            from rllib_lite.jobs.exports import export_rollouts, export_run

            if minari:
                exported = export_rollouts(run_dir, str(path))
            else:
                exported = export_run(
                    run_dir, path, choice, policy=policy, adapter=adapter, force=force
                )
        out.result(exported, minari_text if minari else export_text)


@app.command()
def unpin(
    run_dir: RunDir,
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="first, best, last or an iteration.")
    ],
    as_json: Json = False,
) -> None:
    """Release a checkpoint that `show` lists as pinned, and delete it if it is an old one."""
    with terminal(as_json) as out:
        from rllib_lite.jobs import unpinning

        unpinned = unpinning.unpin(run_dir, checkpoint_choice(checkpoint))
        out.result(unpinned, unpinned_text)


@app.command()
def report(
    run_dirs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_DIR ...", help="Runs, or folders of runs such as a sweep's."),
    ],
    path: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Compare runs on one self-contained HTML page."""
    with terminal(as_json) as out:
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--out is {path}; give a name that ends in .html")
        with out.waiting("drawing"):
            from rllib_lite.reports.html.comparison import write_report

            folders = [place(run_dir) for run_dir in run_dirs]
            written = write_report(folders, place(path), force)
        out.result(written, lambda _: f"Wrote {place(path)}")


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A recipe to print.")] = None,
) -> None:
    """List the ready configs, or print one to copy and change."""
    with terminal(as_json=False) as out:
        paths = recipe_paths()
        if name is None:
            width = max(len(recipe) for recipe in paths)
            for recipe, path in paths.items():
                first_line = path.read_text().splitlines()[0]
                out.print(f"{recipe:{width}}  {first_line.lstrip('# ')}")
        elif name in paths:
            out.print(paths[name].read_text().rstrip())
        else:
            raise InputError(
                f"{name} is not a recipe.{did_you_mean(name, paths)} "
                "`rllib-lite recipes` lists them."
            )
