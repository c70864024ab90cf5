"""The arguments that several commands take."""

import re
from pathlib import Path
from typing import Annotated

import typer

from rllib_lite.config import Config, load_config
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.errors import InputError
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.places import place

_OVERRIDE = re.compile(r"[a-z_][\w.]*=")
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
    """`source` may also be the config.yaml of a run in a bucket, or the first of the overrides."""
    if _OVERRIDE.match(source) and not Path(source).exists():
        return load_config({}, source, *overrides or ())
    if not isinstance(where := place(source), Address):
        return load_config(source, *overrides or ())
    text = where.read_bytes().decode(errors="replace") if where.is_file() else ""
    if not isinstance(settings := parse_yaml(text, str(where)), dict):
        raise InputError(f"{where} is no config; give the config.yaml of a run")
    return load_config(settings, *overrides or ())
