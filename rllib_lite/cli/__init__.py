"""The `rllib-lite` command."""

from rllib_lite.cli.commands import app

__all__ = ["main"]


def main() -> None:
    app(prog_name="rllib-lite")
