"""The arguments that several commands take, as Typer annotations, and the config that they name."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from rllib_lite.config import Config, load_config
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.errors import InputError
from rllib_lite.storage.places import Place, is_in_bucket, place

_OVERRIDE = re.compile(r"[a-z_][\w.]*=")
"""Matches the start of KEY=VALUE."""

RecipeOrFile = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE_OR_FILE", help="A recipe's name, a YAML file or the first KEY=VALUE."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as seed=1."),
]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run directory.")]
Best = Annotated[bool, typer.Option("--best", help="Short for --checkpoint best.")]
CheckpointName = Annotated[
    str | None,
    typer.Option(metavar="WHICH", help="first, best, last or an iteration. By default the last."),
]
Force = Annotated[bool, typer.Option("--force", help="Write over a file that is not our own.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def config_from(source: str, overrides: list[str] | None) -> Config:
    """Load the config that a command's arguments describe.

    `source` is a recipe, a YAML file, the config.yaml of a run in a bucket, or the first override.
    """
    overrides = overrides or []
    if _OVERRIDE.match(source) and not Path(source).exists():
        return load_config({}, source, *overrides)
    if is_in_bucket(source):
        return load_config(_settings_in_bucket(place(source)), *overrides)
    return load_config(source, *overrides)


def _settings_in_bucket(file: Place) -> dict[str, Any]:
    text = file.read_bytes().decode(errors="replace") if file.is_file() else ""
    settings = parse_yaml(text, str(file))
    if not isinstance(settings, dict):
        raise InputError(f"{file} is no config; give the config.yaml of a run")
    return settings
