"""From `env.id` to environments, in this process or on a worker."""

import contextlib
import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rllib_lite.arguments.placeholders import resolved
from rllib_lite.base.import_strings import (
    import_callable,
    import_module,
    is_import_string,
    require_extra,
)
from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import SpaceTree, check_action_space
from rllib_lite.config import Config
from rllib_lite.config.sections.environment import EnvConfig, WrapperConfig
from rllib_lite.envs.absent import AbsentEnv
from rllib_lite.envs.action_bounds import with_inner_action_bounds
from rllib_lite.errors import FAILURES, EnvError, InputError, did_you_mean, own_traceback

_ATARI_LIMIT = "max_num_frames_per_episode"


@dataclass(frozen=True)
class EnvFactory:
    """Makes the configured environment.

    It carries the registration or the callable itself, so an environment that only the user's
    script or test has registered reaches the workers too.
    """

    config: EnvConfig
    source: EnvSpec | Callable[..., Any]
    wrappers: tuple[Callable[..., Any], ...] = ()
    for_evaluation: "EnvFactory | None" = None
    """Set if evaluation has an environment of its own."""

    @classmethod
    def of_run(cls, config: Config) -> "EnvFactory":
        other = config.evaluation.env.applied_to(config.env)
        own = cls.find(other, "evaluation.env") if other != config.env else None
        return dataclasses.replace(cls.find(config.env), for_evaluation=own)

    @classmethod
    def find(cls, config: EnvConfig, key: str = "env") -> "EnvFactory":
        wrappers = tuple(import_callable(own.id, f"{key}.wrappers") for own in config.wrappers)
        if not config.exists:
            return cls(config, AbsentEnv)
        if is_import_string(config.id):
            return cls(config, import_callable(config.id, f"{key}.id"), wrappers)
        module, _, name = config.id.rpartition(":")
        if module:  # Gymnasium's own form, `module:Name-v0`: importing registers the id.
            import_module(module, f"{key}.id")
        elif name not in gym.registry and re.match(r"ALE/|\w+NoFrameskip-", name):
            require_extra("atari", "ale_py")
            import_module("ale_py", f"{key}.id")
        if name not in gym.registry:
            versions = [
                spec.id for spec in gym.registry.values() if name == spec.id.rpartition("-v")[0]
            ]
            raise InputError(
                f"{key}.id is {config.id}, which Gymnasium does not know."
                f"{did_you_mean(name, versions[-1:] or gym.registry)} "
                "For an environment of your own, give module:callable, and for one that a "
                f"package registers, package:{name}."
            )
        return cls(config, gym.registry[name], wrappers)

    @property
    def modules(self) -> list[str]:
        """Where the environment is defined and, if its id says so, where it is registered."""
        maker = self.source.entry_point if isinstance(self.source, EnvSpec) else self.source
        defined = (
            maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
        )
        named = [own.id.partition(":")[0] for own in self.config.wrappers]
        named.append(self.config.id.rpartition(":")[0])
        others = self.for_evaluation.modules if self.for_evaluation else []
        return [name for name in (defined, *named, *others) if name]

    def import_source(self) -> None:
        """Import the environment's code, which a registration only names."""
        if isinstance(self.source, EnvSpec) and isinstance(self.source.entry_point, str):
            load_env_creator(self.source.entry_point)

    def make(self) -> gym.Env[Any, Any]:
        try:
            env = self._make()
        except InputError:
            raise
        except gym.error.DependencyNotInstalled as error:
            raise InputError(f"{self.config.id} needs a package: {error}") from None
        except FAILURES as error:
            if isinstance(error, TypeError):
                self._check_arguments()
            raise env_error(f"making {self.config.id}", error) from error
        with contextlib.ExitStack() as undo:
            undo.callback(env.close)
            for wrap, named in zip(self.wrappers, self.config.wrappers, strict=False):
                env = _wrapped(env, wrap, named)
            undo.pop_all()
        return with_inner_action_bounds(env) if self.config.inner_action_bounds else env

    def with_first_wrappers(self, count: int) -> "EnvFactory":
        plain = self.config.model_copy(update={"action_mask": False})
        return dataclasses.replace(self, config=plain, wrappers=self.wrappers[:count])

    def make_many(self, count: int) -> list[gym.Env[Any, Any]]:
        envs: list[gym.Env[Any, Any]] = []
        with contextlib.ExitStack() as undo:
            try:
                for _ in range(count):
                    envs.append(undo.enter_context(contextlib.closing(self.make())))
            except EnvError as error:
                if not envs:
                    raise
                raise EnvError(
                    f"{error}\nThat was instance {len(envs) + 1} in one process. If it allows only "
                    "one, set rollout.envs equal to rollout.workers"
                ) from error.__cause__
            undo.pop_all()
        return envs

    def _check_arguments(self) -> None:
        """Refuse `env.kwargs` that do not fit the signature of the environment's constructor."""
        maker, kwargs = self.source, self.config.kwargs
        if isinstance(maker, EnvSpec):
            entry = maker.entry_point or ""
            own = inspect.signature(gym.make).parameters
            kwargs = maker.kwargs | {key: value for key, value in kwargs.items() if key not in own}
            maker = load_env_creator(entry) if isinstance(entry, str) else entry
        try:
            inspect.signature(maker).bind(**kwargs)
        except TypeError as error:
            raise InputError(
                f"{self.config.id} cannot be made with env.kwargs {self.config.kwargs}: {error}"
            ) from None

    def _make(self) -> gym.Env[Any, Any]:
        config = self.config
        kwargs = resolved(config.kwargs)
        if isinstance(self.source, EnvSpec):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                return gym.make(self.source, config.max_episode_steps, True, **kwargs)
        env = self.source(**kwargs)
        if not isinstance(env, gym.Env):
            kind = "the class " + env.__name__ if inspect.isclass(env) else type(env).__name__
            raise InputError(f"env.id {config.id} returned {kind}; return a gymnasium.Env")
        limit = config.max_episode_steps
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    def make_native(self, count: int) -> gym.vector.VectorEnv[Any, Any, Any] | None:
        """The environment's own vector form, if it has one and the config allows it."""
        spec, config = self.source, self.config
        allowed = config.native_vector and not (
            config.problems or config.wrappers or config.action_mask
        )
        if not (allowed and isinstance(spec, EnvSpec) and spec.vector_entry_point):
            return None
        limit = config.max_episode_steps or spec.max_episode_steps
        spec = dataclasses.replace(spec, max_episode_steps=limit, kwargs=dict(spec.kwargs))
        kwargs = resolved(config.kwargs)
        return gym.make_vec(spec, count, "vector_entry_point", **kwargs)

    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """The observation and action space, checked to be of kinds that the package handles."""
        with contextlib.closing(self.make()) as env:
            for name in ("observation_space", "action_space"):
                if not hasattr(env, name):
                    raise InputError(f"{self.config.id} has no {name}; set it in __init__")
            SpaceTree(env.observation_space)
            check_action_space(env.action_space)
            if self.config.action_mask:
                mask_length(env.action_space)
            return env.observation_space, env.action_space

    @property
    def has_time_limit(self) -> bool:
        registered = isinstance(self.source, EnvSpec) and self.source.max_episode_steps
        by_frames = isinstance(self.source, EnvSpec) and self.source.kwargs.get(_ATARI_LIMIT)
        wrapped = gym.wrappers.TimeLimit in self.wrappers
        return bool(self.config.max_episode_steps or registered or by_frames or wrapped)

    @property
    def success_return(self) -> float | None:
        if self.config.success_return is None and isinstance(self.source, EnvSpec):
            return self.source.reward_threshold
        return self.config.success_return


@dataclass(frozen=True)
class OneInstance(EnvFactory):
    """Gives the same environment each time, for a process that may have only one."""

    _made: list[gym.Env[Any, Any]] = dataclasses.field(default_factory=list)

    def make(self) -> gym.Env[Any, Any]:
        if not self._made:
            self._made.append(super().make())
        return _Borrowed(self._made[0])

    def close(self) -> None:
        if self._made:
            self._made.pop().close()


class _Borrowed(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """It stays open for the next to use."""


def _wrapped(
    env: gym.Env[Any, Any], wrap: Callable[..., Any], named: WrapperConfig
) -> gym.Env[Any, Any]:
    """A wrapper that fails to be made does so for what it was given, so no retry will help."""
    try:
        wrapped = wrap(env, **resolved(named.kwargs))
    except InputError:
        raise
    except FAILURES as error:
        raise InputError(
            f"the wrapper {named.id} cannot be made from the environment and the arguments "
            f"{named.kwargs}:\n{own_traceback(error)}"
        ) from None
    if not isinstance(wrapped, gym.Env):
        raise InputError(
            f"the wrapper {named.id} returned {type(wrapped).__name__}; return a gymnasium.Env"
        )
    return wrapped


def env_error(doing: str, error: BaseException, who: str = "the environment") -> EnvError:
    """An error that carries the user's own traceback as text, without the package's frames."""
    return EnvError(f"{who} raised while {doing}:\n{own_traceback(error)}")
