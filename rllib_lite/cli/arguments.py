"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

RecipeOrFile = Annotated[
    str, typer.Argument(metavar="RECIPE_OR_FILE", help="A recipe's name or a YAML file.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as seed=1."),
]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run directory.")]
Best = Annotated[
    bool, typer.Option("--best", help="Take the best-evaluated checkpoint, not the last.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
