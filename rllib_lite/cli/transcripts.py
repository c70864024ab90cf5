"""The command that prints what a language model said."""

from typing import Annotated

import typer

from rllib_lite.cli.arguments import Json, RunDir
from rllib_lite.cli.terminal import terminal
from rllib_lite.storage.history import History


def transcripts(
    run_dir: RunDir,
    evaluation: Annotated[
        bool, typer.Option("--evaluation", help="Episodes of evaluations, and not of training.")
    ] = False,
    iteration: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Only this one. 0 is the first weights.")
    ] = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Only the last iteration that has episodes.")
    ] = False,
    problem: Annotated[str | None, typer.Option(metavar="ID", help="Only this problem.")] = None,
    min_reward: Annotated[float | None, typer.Option(metavar="X", help="At least this.")] = None,
    max_reward: Annotated[float | None, typer.Option(metavar="X", help="At most this.")] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only those whose reward or environment raised.")
    ] = False,
    text: Annotated[
        str | None, typer.Option(metavar="WORDS", help="Only those with this text, in any case.")
    ] = None,
    rendered: Annotated[
        bool, typer.Option("--rendered", help="Show the exact text that the model saw.")
    ] = False,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Most episodes to print.")] = 10,
    as_json: Json = False,
) -> None:
    """Print a language run's episodes, the latest first."""
    with terminal(as_json) as out:
        from rllib_lite.jobs.transcripts import Search, find_transcripts
        from rllib_lite.reports.transcripts import found_text

        search = Search(
            evaluation, iteration, problem, min_reward, max_reward, failed, text, latest
        )
        result = find_transcripts(History.of(run_dir), search, limit, rendered)
        out.result(result, found_text)
