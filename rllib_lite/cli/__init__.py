"""The `rllib-lite` command."""

from rllib_lite.cli import jobs, transcripts
from rllib_lite.cli.commands import app

__all__ = ["main"]

for _command in (transcripts.transcripts, jobs.serve, jobs.retrain, jobs.rollback, jobs.sweep):
    app.command()(_command)


def main() -> None:
    app(prog_name="rllib-lite")
