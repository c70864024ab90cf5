"""The `env` section of a config, and `evaluation.env`, which overrides it for evaluation."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from rllib_lite.base.encodings import known_encoding
from rllib_lite.base.import_strings import is_import_string
from rllib_lite.config.section import Section

NO_ENVIRONMENT = "none"
"""The `env.id` of an offline run that has no environment."""
Encoding = Annotated[str, AfterValidator(known_encoding)] | None
"""The name of a text encoding, or None to detect it."""


class WrapperConfig(Section):
    """One entry of `env.wrappers`."""

    id: str
    """A wrapper as module:Class, or a function that takes the environment and returns one."""
    kwargs: dict[str, JsonValue] = Field({})
    """Keyword arguments for the wrapper."""

    @model_validator(mode="before")
    @classmethod
    def _in_short(cls, value: object) -> object:
        """Accept the short forms `module:Class` and `module:Class: {its arguments}`."""
        if isinstance(value, dict) and len(value) == 1 and not value.keys() & cls.model_fields:
            name, kwargs = next(iter(value.items()))
            return {"id": name, "kwargs": kwargs or {}}
        return {"id": value} if isinstance(value, str) else value

    @field_validator("id")
    @classmethod
    def _can_be_imported(cls, value: str) -> str:
        if not is_import_string(value):
            module, _, name = value.rpartition(".")
            raise ValueError(f"give module:Class, such as {module or 'gymnasium.wrappers'}:{name}")
        return value


def _as_list(value: object) -> object:
    """Let a single wrapper stand for a list of one."""
    return [value] if isinstance(value, str | dict) else value


Wrappers = Annotated[tuple[WrapperConfig, ...], BeforeValidator(_as_list)]


class EnvConfig(Section):
    """The `env` section: how to make the environment, and which problems it plays."""

    id: str = Field(min_length=1)
    """A Gymnasium or PettingZoo id, or module:callable importable from the working directory. With
    `offline` it may be left out."""
    kwargs: dict[str, JsonValue] = Field({})
    """Keyword arguments for the environment."""
    problems: str | None = Field(None, min_length=1)
    """A data set with a row for each problem: a CSV, TSV, JSON Lines, Parquet or Arrow file, a
    folder of them, or module:function."""
    problems_encoding: Encoding = None
    """The encoding of the text files of `env.problems`, such as cp1251. By default UTF-8, UTF-16,
    UTF-32 and Windows-1252 are told apart."""
    max_episode_steps: int | None = Field(None, ge=1)
    """Truncate episodes at this length. Without any time limit, the episodes of a group are cut off
    at 10,000 steps."""
    success_return: float | None = None
    """The return that counts as success when `info` has no `success` or `is_success`.
    By default the environment's registered reward threshold."""
    native_vector: bool = True
    """Use the environment's own vectorised implementation, if it has one that behaves like separate
    copies."""
    backend: Literal["gymnasium", "envpool"] = "gymnasium"
    """The library that runs the environment. envpool collects on EnvPool's version of `env.id`, and
    gives up exact resuming."""
    wrappers: Wrappers = ()
    """Wrappers round the environment, the innermost first."""
    inner_action_bounds: bool = True
    """Learn a Box action within its bounds also where a wrapper, such as ClipAction, hides them."""
    action_mask: bool = False
    """Take only the actions that the environment's mask allows."""

    @property
    def exists(self) -> bool:
        """Whether there is an environment. An offline run may have none."""
        return self.id != NO_ENVIRONMENT


class EnvOverrides(Section):
    """The `evaluation.env` section: how the evaluation's environment differs from `env`."""

    id: str | None = Field(None, min_length=1)
    """Another environment to evaluate on, with the same spaces."""
    kwargs: dict[str, JsonValue] = Field({})
    """Keyword arguments for evaluation, which are added to `env.kwargs` or replace those of the
    same name."""
    wrappers: Wrappers | None = None
    """The wrappers for evaluation, in place of all of `env.wrappers`."""
    max_episode_steps: int | None = Field(None, ge=1)
    """The time limit for evaluation, in place of `env.max_episode_steps`."""
    success_return: float | None = None
    """The return that counts as success in evaluation, in place of `env.success_return`."""

    def applied_to(self, env: EnvConfig) -> EnvConfig:
        """Return the settings of the evaluation's environment, given the training one's."""
        overrides = {name: value for name, value in self if value is not None}
        overrides["kwargs"] = env.kwargs | self.kwargs
        return env.model_copy(update=overrides)
