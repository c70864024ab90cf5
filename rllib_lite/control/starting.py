"""Whether a control policy's weights mean the same in another run, or on another environment."""

import logging
from typing import Any, Literal

from rllib_lite.agents.base import Traits
from rllib_lite.arguments.credentials import without_credentials
from rllib_lite.arguments.placeholders import comparable, with_placeholders_of
from rllib_lite.base.spaces import (
    Spaces,
    SpaceTree,
    is_unbounded_box,
    space_from_json,
    space_to_json,
)
from rllib_lite.config.schema import Config
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.errors import InputError, StartingWeightsError
from rllib_lite.storage.state_files import PolicySpec

_log = logging.getLogger(__name__)
_Bounds = Literal["all", "of bytes", "none"]
"""Which of a space's bounds a policy scales by."""


def settings_of(config: Config, theirs: PolicySpec) -> dict[str, Any]:
    """By dotted key, the settings with which a run of `config` can start from these weights."""
    if "model" not in theirs:
        return {}
    before = ModelConfig(**theirs["model"]).model_dump(mode="json")
    names = ["normalize_observations"]
    shaping = ["hidden", "activation", "channels", "cnn", "memory", "memory_size"]
    unset = config.unset()
    if not (before["id"] or config.model.id):
        names += shaping
    elif config.model.id in (None, before["id"]) and all(
        f"model.{name}" in unset for name in shaping
    ):
        has_credentials = without_credentials({"model": before}) != {"model": before}
        names += [*shaping, "id"] if has_credentials else [*shaping, "id", "kwargs"]
    settings = {f"model.{name}": before[name] for name in names}
    if is_unbounded_box(space_from_json(theirs["action_space"])):
        settings["env.inner_action_bounds"] = False
    return settings


def check_start(model: ModelConfig, theirs: PolicySpec, traits: Traits) -> None:
    """Tensors' shapes are compared too, once a learner has built the policy."""
    if "model" not in theirs:
        raise StartingWeightsError("they are a language model's. Give a run of this kind")
    before = ModelConfig(**theirs["model"])
    shaping = ["hidden", "activation", "cnn", "memory", "normalize_observations"]
    for name in shaping + ["memory_size"] * bool(model.memory):
        if (there := getattr(before, name)) != (here := getattr(model, name)):
            raise StartingWeightsError.of_setting(f"model.{name}", there, here)
    ours = {"model": model.model_dump(mode="json", include={"id", "kwargs"})}
    stored = {"model": before.model_dump(mode="json", include={"id", "kwargs"})}
    if comparable(with_placeholders_of(stored, ours)) != comparable(ours):
        _log.warning(
            "The weights were learned with model.id %s and model.kwargs %s. If the model now "
            "computes something else from them, the run starts from a ruined policy.",
            before.id,
            without_credentials(stored)["model"]["kwargs"],
        )
    for name in ("observation_space", "action_space"):
        if (space := getattr(traits, name)) is not None:
            SpaceTree(space)  # Refuses one of a kind that has no JSON.
            bounds = _bounds_that_matter(name, theirs["scaling"])
            if _meaning(theirs[name], bounds) != _meaning(space_to_json(space), bounds):
                raise StartingWeightsError(
                    f"{name} is {space_from_json(theirs[name])} there and {space} here. Keep that "
                    "run's spaces"
                )


def check_other_head(config: Config, theirs: PolicySpec) -> None:
    """Only Box actions are computed otherwise: with the highest value or logit it is the same."""
    is_squashed = config.algorithm.head == "squashed"
    if is_squashed == (theirs["head"] == "squashed"):
        return
    there, here = ("clipped", "squashed by tanh")[:: 1 if is_squashed else -1]
    difference = f"actions are {there} there and {here} here"
    if config.model.id:
        raise StartingWeightsError(f"{difference}, which takes other outputs of {config.model.id}")
    if theirs["scaling"]["actions"] == "unscaled":
        raise StartingWeightsError(f"{difference}, and those weights ignore the actions' bounds")
    _log.warning(
        "The policy starts out a little changed: %s. Actions near the middle of their range stay "
        "the same, and others move by up to an eighth of it.",
        difference,
    )


def check_same_meaning(training: Spaces, evaluation: Spaces) -> None:
    for name, ours, theirs in zip(("observation", "action"), training, evaluation, strict=True):
        bounds: _Bounds = "all" if name == "action" else "of bytes"
        if _meaning(space_to_json(ours), bounds) != _meaning(space_to_json(theirs), bounds):
            raise InputError(
                f"{name}_space is {ours} in training, but {theirs} with evaluation.env; give both "
                "the same. evaluation.env.wrappers replaces all of env.wrappers"
            )


def _bounds_that_matter(space_name: str, scaling: dict[str, Any]) -> _Bounds:
    if space_name == "action_space":
        return "all" if scaling["actions"] == "to bounds" else "none"
    return "of bytes" if scaling["bytes"] == "from bounds" else "none"


def _meaning(facts: Any, bounds: _Bounds) -> object:
    """A space's JSON, less what a policy takes no notice of."""
    if isinstance(facts, list):
        return [_meaning(part, bounds) for part in facts]
    if not isinstance(facts, dict):
        return facts
    is_bytes = facts.get("dtype") == "uint8"
    bounds_matter = bounds == "all" or (bounds == "of bytes" and is_bytes)
    ignored = {"dtype"} if bounds_matter else {"dtype", "low", "high"}
    kept = {key: _meaning(value, bounds) for key, value in facts.items() if key not in ignored}
    return kept | {"bytes": is_bytes}
