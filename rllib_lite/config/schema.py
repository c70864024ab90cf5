"""`Config`, the validated settings of one run.

fields.py declares its fields. This file fills in the defaults that depend on the algorithm and the
kind of run, remembers which settings the user left unset, and runs the checks.
"""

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
from rllib_lite.config.fields import ConfigFields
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
"""The pydantic context for a stored run's config. In it no user code is imported, no defaults are
chosen for the algorithm, and a credential is not refused."""


class Config(ConfigFields):
    """The settings of one run."""

    _defaults: dict[str, Any] = PrivateAttr(default_factory=dict)
    """The value of each setting that the user left unset, by its dotted key."""

    def __eq__(self, other: object) -> bool:
        """Compare the settings' values, whether or not the user set them."""
        return isinstance(other, Config) and dict(self) == dict(other)

    def unset(self) -> list[str]:
        """The dotted keys that the user left unset, and whose values a run may therefore choose."""
        settings = self.model_dump(mode="json")
        return [key for key, value in self._defaults.items() if value_at(settings, key) == value]

    def given(self) -> dict[str, Any]:
        """Return the settings as JSON, without those that the user left unset."""
        removals = dict.fromkeys(self.unset(), ...)
        return with_values(self.model_dump(mode="json"), removals)

    def leave_unset(self, keys: Iterable[str]) -> None:
        """Mark the present values of `keys` as defaults.

        Only code that builds a config calls this.
        """
        settings = self.model_dump(mode="json")
        self._defaults = {key: value_at(settings, key) for key in keys}

    @model_validator(mode="wrap")
    @classmethod
    def _with_defaults(
        cls, user_settings: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if not isinstance(user_settings, Mapping) or info.context == STORED:
            return validate(user_settings)
        config = validate(_with_defaults_that_suit(user_settings))
        config.leave_unset(unset_keys(config, user_settings))
        return config

    @field_validator(
        "algorithm", mode="before", json_schema_input_type=PPOSettings | UncheckedSettings
    )
    @classmethod
    def _suits_its_type(cls, value: object, info: ValidationInfo) -> AlgorithmSettings:
        if isinstance(value, AlgorithmSettings):
            return value
        algorithm_settings = settings_class(value, may_import=info.context != STORED)
        refuse_settings_of_others(value, algorithm_settings)
        return algorithm_settings.model_validate(value)

    @field_validator("loggers", mode="before")
    @classmethod
    def _are_loggers(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        if isinstance(names, list | tuple):  # Pydantic itself checks any other type.
            for name in names:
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


def _with_defaults_that_suit(user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the unvalidated settings, with the defaults of their algorithm and kind of run."""
    algorithm = user_settings.get("algorithm")
    if isinstance(algorithm, AlgorithmSettings):
        algorithm_settings = type(algorithm)
    else:
        algorithm_settings = settings_class(algorithm)

    if user_settings.get("language"):
        defaults_by_section = dict(algorithm_settings.suits_language)
        settings = with_language_defaults(user_settings, algorithm_settings)
    else:
        defaults_by_section = dict(algorithm_settings.suits)
        settings = dict(user_settings)

    if "iterations" in defaults_by_section:  # The one entry that is a value, and not a section.
        settings.setdefault("iterations", defaults_by_section.pop("iterations"))
    if user_settings.get("offline"):
        settings["env"] = settings.get("env") or {"id": NO_ENVIRONMENT}
        if user_settings.get("filter"):
            defaults_by_section["filter"] = {"metric": "reward"}

    for name, defaults in defaults_by_section.items():
        section = settings.get(name, {})
        # A section with an id, such as a user's model, takes no defaults for the built-in one.
        if not isinstance(section, Mapping) or section.get("id"):
            continue
        settings[name] = {**defaults, **section}
    return settings
