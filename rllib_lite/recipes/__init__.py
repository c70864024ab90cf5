"""Ready configs. Each is a YAML file in this folder whose first line says what it is for."""

from pathlib import Path


def recipe_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
