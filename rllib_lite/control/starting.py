"""Whether a control policy's weights mean the same in another run, or on another environment.

Weights are described by their policy spec, which is stored with them. These checks compare that
with a run that is to start from the weights, or is to play them as a rival.
"""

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
_NETWORK_SETTINGS = ("hidden", "activation", "channels", "cnn", "memory", "memory_size")
"""The settings of `model` that shape the built-in network."""


def inherited_settings(config: Config, spec: PolicySpec) -> dict[str, Any]:
    """By dotted key, the settings with which a run of `config` can start from `spec`'s weights."""
    if "model" not in spec:  # That of another kind of run, which `check_start` refuses.
        return {}
    stored = ModelConfig(**spec["model"]).model_dump(mode="json")
    unset = config.unset()
    are_both_built_in = not stored["id"] and not config.model.id
    names_no_other_model = config.model.id in (None, stored["id"])
    leaves_network_unset = all(f"model.{name}" in unset for name in _NETWORK_SETTINGS)

    names = ["normalize_observations"]
    if are_both_built_in:
        names += _NETWORK_SETTINGS
    elif names_no_other_model and leaves_network_unset:
        names += [*_NETWORK_SETTINGS, "id"]
        has_credentials = without_credentials({"model": stored}) != {"model": stored}
        if not has_credentials:
            names.append("kwargs")
    settings = {f"model.{name}": stored[name] for name in names}
    if is_unbounded_box(space_from_json(spec["action_space"])):
        settings["env.inner_action_bounds"] = False
    return settings


def check_start(model: ModelConfig, spec: PolicySpec, traits: Traits) -> None:
    """Refuse the weights of `spec`, unless they suit `model` and the spaces in `traits`.

    The tensors' shapes are compared later, once a learner has built the policy.
    """
    if "model" not in spec:
        whose = "those of several agents" if "members" in spec else "a language model's"
        raise StartingWeightsError(f"they are {whose}. Give a run of this kind")
    stored_model = ModelConfig(**spec["model"])
    _check_same_network(stored_model, model)
    _warn_of_other_user_model(stored_model, model)
    for name in ("observation_space", "action_space"):
        space = getattr(traits, name)
        if space is None:
            continue
        SpaceTree(space)  # Refuses a kind of space that has no JSON.
        bounds = _bounds_that_matter(name, spec["scaling"])
        if _meaning(spec[name], bounds) != _meaning(space_to_json(space), bounds):
            raise StartingWeightsError(
                f"{name} is {space_from_json(spec[name])} there and {space} here. Keep that "
                "run's spaces"
            )


def _check_same_network(stored_model: ModelConfig, model: ModelConfig) -> None:
    names = ["hidden", "activation", "cnn", "memory", "normalize_observations"]
    if model.memory:
        names.append("memory_size")
    for name in names:
        stored_value = getattr(stored_model, name)
        value = getattr(model, name)
        if stored_value != value:
            raise StartingWeightsError.of_setting(f"model.{name}", stored_value, value)


def _warn_of_other_user_model(stored_model: ModelConfig, model: ModelConfig) -> None:
    """Warn if `model.id` or `model.kwargs` changed, which may or may not matter to the weights."""
    configured = {"model": model.model_dump(mode="json", include={"id", "kwargs"})}
    stored = {"model": stored_model.model_dump(mode="json", include={"id", "kwargs"})}
    if comparable(with_placeholders_of(stored, configured)) != comparable(configured):
        _log.warning(
            "The weights were learned with model.id %s and model.kwargs %s. If the model now "
            "computes something else from them, the run starts from a ruined policy.",
            stored_model.id,
            without_credentials(stored)["model"]["kwargs"],
        )


def check_other_head(config: Config, spec: PolicySpec) -> None:
    """Warn of, or refuse, weights whose Box actions were bounded otherwise than in this run.

    Discrete actions need no check: the highest value and the highest logit are chosen alike.
    """
    is_squashed = config.algorithm.head == "squashed"
    was_squashed = spec["head"] == "squashed"
    if is_squashed == was_squashed:
        return
    if is_squashed:
        difference = "actions are clipped there and squashed by tanh here"
    else:
        difference = "actions are squashed by tanh there and clipped here"
    if config.model.id:
        raise StartingWeightsError(f"{difference}, which takes other outputs of {config.model.id}")
    if spec["scaling"]["actions"] == "unscaled":
        raise StartingWeightsError(f"{difference}, and those weights ignore the actions' bounds")
    _log.warning(
        "The policy starts out a little changed: %s. Actions near the middle of their range stay "
        "the same, and others move by up to an eighth of it.",
        difference,
    )


def check_same_meaning(training: Spaces, evaluation: Spaces) -> None:
    """Refuse an `evaluation.env` whose spaces mean something else than those of training."""
    names = ("observation", "action")
    for name, training_space, evaluation_space in zip(names, training, evaluation, strict=True):
        bounds: _Bounds = "all" if name == "action" else "of bytes"
        training_meaning = _meaning(space_to_json(training_space), bounds)
        evaluation_meaning = _meaning(space_to_json(evaluation_space), bounds)
        if training_meaning != evaluation_meaning:
            raise InputError(
                f"{name}_space is {training_space} in training, but {evaluation_space} with "
                "evaluation.env; give both the same. evaluation.env.wrappers replaces all of "
                "env.wrappers"
            )


def _bounds_that_matter(space_name: str, scaling: dict[str, Any]) -> _Bounds:
    if space_name == "action_space":
        return "all" if scaling["actions"] == "to bounds" else "none"
    return "of bytes" if scaling["bytes"] == "from bounds" else "none"


def _meaning(space_json: Any, bounds: _Bounds) -> object:
    """A space's JSON, less what a policy takes no notice of."""
    if isinstance(space_json, list):
        return [_meaning(part, bounds) for part in space_json]
    if not isinstance(space_json, dict):
        return space_json
    is_bytes = space_json.get("dtype") == "uint8"
    bounds_matter = bounds == "all" or (bounds == "of bytes" and is_bytes)
    ignored = {"dtype"} if bounds_matter else {"dtype", "low", "high"}
    meaning = {
        key: _meaning(value, bounds) for key, value in space_json.items() if key not in ignored
    }
    return meaning | {"bytes": is_bytes}
