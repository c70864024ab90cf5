"""From `env.id` to environments, in this process or on a worker."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rllib_lite.config.schema import EnvConfig
from rllib_lite.errors import FAILURES, EnvError, InputError, did_you_mean, own_traceback
from rllib_lite.import_strings import import_callable, import_module, is_import_string
from rllib_lite.spaces import SpaceTree, check_action_space


@dataclass(frozen=True)
class EnvFactory:
    """Makes the configured environment.

    It carries the registration or the callable itself, so an environment that only the user's
    script or test has registered reaches the workers too.
    """

    config: EnvConfig
    source: EnvSpec | Callable[..., Any]

    @classmethod
    def find(cls, config: EnvConfig) -> "EnvFactory":
        if is_import_string(config.id):
            return cls(config, import_callable(config.id, "env.id"))
        module, _, name = config.id.rpartition(":")
        if module:  # Gymnasium's own form, `module:Name-v0`: importing registers the id.
            import_module(module, "env.id")
        if name not in gym.registry:
            versions = [
                spec.id for spec in gym.registry.values() if name == spec.id.rpartition("-v")[0]
            ]
            raise InputError(
                f"env.id is {config.id}, which Gymnasium does not know."
                f"{did_you_mean(name, versions[-1:] or gym.registry)} "
                "For an environment of your own, give module:callable."
            )
        return cls(config, gym.registry[name])

    @property
    def modules(self) -> list[str]:
        """Where the environment is defined and, if its id says so, where it is registered."""
        maker = self.source.entry_point if isinstance(self.source, EnvSpec) else self.source
        defined = (
            maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")
        )
        return [name for name in (defined, self.config.id.rpartition(":")[0]) if name]

    def import_source(self) -> None:
        """Import the environment's code, which a registration only names."""
        if isinstance(self.source, EnvSpec) and isinstance(self.source.entry_point, str):
            load_env_creator(self.source.entry_point)

    def make(self) -> gym.Env[Any, Any]:
        try:
            return self._make()
        except InputError:
            raise
        except gym.error.DependencyNotInstalled as error:
            raise InputError(f"{self.config.id} needs a package: {error}") from None
        except FAILURES as error:
            if isinstance(error, TypeError):
                self._check_arguments()
            raise env_error(f"making {self.config.id}", error) from error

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
        config, kwargs = self.config, copy.deepcopy(self.config.kwargs)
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
        allowed = config.native_vector and not config.problems
        if not (allowed and isinstance(spec, EnvSpec) and spec.vector_entry_point):
            return None
        limit = config.max_episode_steps or spec.max_episode_steps
        spec = dataclasses.replace(spec, max_episode_steps=limit, kwargs=dict(spec.kwargs))
        kwargs: dict[str, Any] = copy.deepcopy(config.kwargs)
        return gym.make_vec(spec, count, "vector_entry_point", **kwargs)

    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """The observation and action space, checked to be of kinds that the package handles."""
        with contextlib.closing(self.make()) as env:
            for name in ("observation_space", "action_space"):
                if not hasattr(env, name):
                    raise InputError(f"{self.config.id} has no {name}; set it in __init__")
            SpaceTree(env.observation_space)
            check_action_space(env.action_space)
            return env.observation_space, env.action_space

    @property
    def has_time_limit(self) -> bool:
        registered = isinstance(self.source, EnvSpec) and self.source.max_episode_steps
        return bool(self.config.max_episode_steps or registered)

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


def env_error(doing: str, error: BaseException, who: str = "the environment") -> EnvError:
    """An error that carries the user's own traceback as text, without the package's frames."""
    return EnvError(f"{who} raised while {doing}:\n{own_traceback(error)}")
