"""The `rllib-lite` command.

`commands.py` has the app and most commands, and those of `jobs.py` and `transcripts.py` are added
here. A command's docstring is its --help text.
"""

from rllib_lite.cli import jobs, transcripts
from rllib_lite.cli.commands import app

__all__ = ["main"]

_MANY_RUNS = (jobs.serve, jobs.retrain, jobs.rollback, jobs.sweep, jobs.tune)
for _command in (transcripts.transcripts, *_MANY_RUNS):
    app.command()(_command)


def main() -> None:
    """Run the command that the process's arguments name."""
    app(prog_name="rllib-lite")
