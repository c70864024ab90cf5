"""`Config`: the settings in `outline.py`, with their defaults filled in and their checks."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import (
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rllib_lite.arguments.credentials import hide_credentials, refuse_credentials
from rllib_lite.config.agreement import check_agreement
from rllib_lite.config.defaults import unset_keys, value_at, with_values
from rllib_lite.config.outline import Outline
from rllib_lite.config.section import named_or_imported
from rllib_lite.config.sections.algorithms import (
    AlgorithmSettings,
    PPOSettings,
    UncheckedSettings,
    refuse_settings_of_others,
    settings_class,
)
from rllib_lite.config.sections.environment import NO_ENVIRONMENT
from rllib_lite.config.sections.language import with_language_defaults

STORED = "stored"
"""The context in which the config of a stored run is validated."""


class Config(Outline):
    """The settings of one run."""

    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    """The value of each setting that the user left unset, by its dotted key."""

    def __eq__(self, other: object) -> bool:
        """By the settings' values, whether the user set them or not."""
        return isinstance(other, Config) and dict(self) == dict(other)

    def unset(self) -> list[str]:
        """The dotted keys that the user left unset, and whose values a run may therefore choose."""
        settings = self.model_dump(mode="json")
        return [key for key, value in self._defaults.items() if value_at(settings, key) == value]

    def given(self) -> dict[str, Any]:
        """The settings as JSON, less those that are `unset`."""
        return with_values(self.model_dump(mode="json"), dict.fromkeys(self.unset(), ...))

    def leave_unset(self, keys: Iterable[str]) -> None:
        """Have the present values of `keys` count as defaults. For whoever makes the config."""
        settings = self.model_dump(mode="json")
        self._defaults = {key: value_at(settings, key) for key in keys}

    @model_validator(mode="wrap")
    @classmethod
    def _with_defaults(
        cls, given: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if not isinstance(given, Mapping) or info.context == STORED:
            return validate(given)
        config = validate(_with_defaults_that_suit(given))
        config.leave_unset(unset_keys(config, given))
        return config

    @field_validator(
        "algorithm", mode="before", json_schema_input_type=PPOSettings | UncheckedSettings
    )
    @classmethod
    def _suits_its_type(cls, value: object, info: ValidationInfo) -> AlgorithmSettings:
        if isinstance(value, AlgorithmSettings):
            return value
        chosen = settings_class(value, may_import=info.context != STORED)
        refuse_settings_of_others(value, chosen)
        return chosen.model_validate(value)

    @field_validator("loggers", mode="before")
    @classmethod
    def _are_loggers(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        for name in names if isinstance(names, list | tuple) else ():
            named_or_imported(str(name), ["tensorboard", "mlflow", "wandb"])
        return names

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        check_agreement(self)
        return self

    @model_validator(mode="after")
    def _keeps_secrets(self, info: ValidationInfo) -> Self:
        settings = self.model_dump(mode="json")
        if info.context != STORED:
            refuse_credentials(settings)
        hide_credentials(settings)
        return self


def _with_defaults_that_suit(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the defaults that its algorithm and its kind of run have for other sections."""
    algorithm = given.get("algorithm")
    kind = (
        type(algorithm) if isinstance(algorithm, AlgorithmSettings) else settings_class(algorithm)
    )
    suitable = dict(kind.suits_language if given.get("language") else kind.suits)
    settings = with_language_defaults(given, kind) if given.get("language") else dict(given)
    if "iterations" in suitable:
        settings.setdefault("iterations", suitable.pop("iterations"))
    if given.get("offline"):
        settings["env"] = settings.get("env") or {"id": NO_ENVIRONMENT}
        if given.get("filter"):
            suitable["filter"] = {"metric": "reward"}
    for name, defaults in suitable.items():
        section = settings.get(name, {})
        if not isinstance(section, Mapping) or section.get("id"):
            continue
        workers = section.get("workers")
        if "envs" in defaults and isinstance(workers, int):
            defaults = {**defaults, "envs": max(defaults["envs"], workers)}
        settings[name] = {**defaults, **section}
    return settings
