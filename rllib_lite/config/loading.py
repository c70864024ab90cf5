"""Loads a checked `Config` from a recipe, a file or a mapping, plus `key=value` overrides.

Settings in an older format are upgraded first. Whatever is wrong with them is raised as an
`InputError` that names the setting.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rllib_lite.config.defaults import value_at, with_values
from rllib_lite.config.explaining import explain
from rllib_lite.config.schema import STORED, Config
from rllib_lite.config.sections.algorithms import settings_class
from rllib_lite.config.yaml_text import dump_yaml, parse_yaml, read_yaml
from rllib_lite.errors import InputError, did_you_mean
from rllib_lite.migrations import CONFIG_VERSION, current_config
from rllib_lite.recipes import recipe_paths

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


def load_config(source: ConfigSource, *overrides: str) -> Config:
    """Load a recipe, a YAML file, a mapping or a config, then apply the overrides in order.

    For example: `load_config("cartpole-ppo", "seed=1", "model.hidden=[32, 32]")`.

    Args:
        source: A recipe's name, a YAML file's path, a mapping of settings, or a `Config`.
        overrides: Each is `dotted.key=value`, with the value in YAML.
    """
    if isinstance(source, Config):
        settings = source.given()
    elif isinstance(source, Mapping):
        settings = dict(source)
    else:
        settings = _read(os.fspath(source))
    settings = current_config(settings)
    for override in overrides:
        settings = _overridden(settings, override)
    return _validated(current_config(settings), None)  # An override may set `version` too.


def with_defaults(config: Config, values: Mapping[str, Any]) -> Config:
    """Return `config` with `values` for those of their dotted keys that the user left unset.

    The settings that get a new value still count as unset afterwards.
    """
    unset = config.unset()
    settings = config.model_dump(mode="json")
    changes = {
        key: value
        for key, value in values.items()
        if key in unset and value != value_at(settings, key)
    }
    if not changes:
        return config
    changed = _validated(with_values(settings, changes), None)
    changed.leave_unset([*unset, *changed.unset()])  # The latter are those of a new section.
    return changed


def stored_config(settings: Mapping[str, Any]) -> Config:
    """Load a stored run's config without importing the user's code, which may be elsewhere."""
    return _validated(current_config(settings), STORED)


def _validated(settings: Mapping[str, Any], context: str | None) -> Config:
    version = settings.get("version")
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise InputError(
            f"the config has format version {version}, and this rllib-lite reads up to "
            f"{CONFIG_VERSION}; upgrade rllib-lite"
        )
    try:
        return Config.model_validate(settings, context=context)
    except ValidationError as error:
        algorithm = settings_class(settings.get("algorithm"), may_import=context != STORED)
        raise InputError(explain(error, Config, sections={"algorithm": algorithm})) from None


def config_text(config: Config) -> str:
    """The config as YAML, with every default written out."""
    return dump_yaml(config.model_dump(mode="json"))


def _read(name: str) -> dict[str, Any]:
    """Read the settings of a file or a recipe. A file wins over a recipe of the same name."""
    recipes = recipe_paths()
    path = Path(name)
    if not path.is_file() and name in recipes:
        path = recipes[name]
    elif path.is_dir():
        raise InputError(
            f"{name} is a folder; give a recipe or a YAML file. "
            f"To continue a run, give its config.yaml and --run-dir {name}"
        )
    elif not path.exists():
        raise InputError(
            f"{name} is neither a recipe nor a file.{did_you_mean(name, recipes)} "
            "`rllib-lite recipes` lists the recipes."
        )
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise InputError(
            f"{path} holds no `key: value` settings; `rllib-lite recipes cartpole-ppo` "
            "prints an example"
        )
    # By default the run is named after the file, in a form that fits `NAME_PATTERN`.
    run_name = re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")[:80]
    return {"name": run_name or "run", **settings}


def _overridden(settings: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path):
        raise InputError(f"{override!r} is not an override; write KEY=VALUE, such as seed=1")
    return _with_value(settings, path, parse_yaml(text, f"the value of {key}"))


def _with_value(section: object, path: list[str], value: Any) -> dict[str, Any]:
    """A copy of `section` with `value` at `path`."""
    copy = dict(section) if isinstance(section, Mapping) else {}
    name, *inner_path = path
    if inner_path:
        copy[name] = _with_value(copy.get(name), inner_path, value)
    else:
        copy[name] = value
    return copy
