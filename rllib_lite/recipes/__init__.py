"""Ready configs. Each is a YAML file in this folder whose first line says what it is for."""

from pathlib import Path


def recipe_paths() -> dict[str, Path]:
    """The YAML file of each recipe, by the recipe's name."""
    paths = sorted(Path(__file__).parent.glob("*.yaml"))
    return {path.stem: path for path in paths}
