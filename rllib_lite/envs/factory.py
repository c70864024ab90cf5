"""Making environments from a run's `env` settings, in this process or on a worker.

`EnvFactory.find` looks up `env.id` and the wrappers once. The factory is then sent to wherever
environments are needed, and turns failures of the user's code into errors that name the cause.
"""

import contextlib
import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from rllib_lite.envs.games import SeveralAgentsError, is_game, registered_game
from rllib_lite.errors import FAILURES, EnvError, InputError, did_you_mean, own_traceback

_ATARI_LIMIT = "max_num_frames_per_episode"
"""The argument by which an Atari game ends long episodes, in place of a `TimeLimit` wrapper."""


class _Api(NamedTuple):
    """A kind of environment: what messages call it, and how to tell one."""

    name: str
    is_env: Callable[[object], bool]


_GYMNASIUM = _Api("a gymnasium.Env", lambda env: isinstance(env, gym.Env))
_PETTINGZOO = _Api("a PettingZoo environment", is_game)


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
    script_rules: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """By name, the functions of the user's script or notebook that play agents of a game."""

    @classmethod
    def of_run(cls, config: Config) -> "EnvFactory":
        """The factory of a run's training environment, with `for_evaluation` if that differs."""
        evaluation_config = config.evaluation.env.applied_to(config.env)
        rules = _script_rules(config)
        for_evaluation = None
        if evaluation_config != config.env:
            for_evaluation = cls.find(evaluation_config, "evaluation.env")
            for_evaluation = dataclasses.replace(for_evaluation, script_rules=rules)
        factory = cls.find(config.env)
        return dataclasses.replace(factory, for_evaluation=for_evaluation, script_rules=rules)

    @classmethod
    def find(cls, config: EnvConfig, key: str = "env") -> "EnvFactory":
        """Look up the environment and its wrappers. `key` names the settings in messages."""
        wrappers = tuple(
            import_callable(wrapper.id, f"{key}.wrappers") for wrapper in config.wrappers
        )
        if not config.exists:
            return cls(config, AbsentEnv)
        if is_import_string(config.id):
            return cls(config, import_callable(config.id, f"{key}.id"), wrappers)
        return cls(config, _registered(config.id, key), wrappers)

    @property
    def modules(self) -> list[str]:
        """The modules that define the environment and its wrappers, for evaluation too.

        The module that registers the environment is among them if the id names it.
        """
        maker = self.source.entry_point if isinstance(self.source, EnvSpec) else self.source
        if isinstance(maker, str):
            modules = [maker.partition(":")[0]]
        else:
            modules = [getattr(maker, "__module__", "")]
        modules += [wrapper.id.partition(":")[0] for wrapper in self.config.wrappers]
        modules.append(self.config.id.rpartition(":")[0])
        if self.for_evaluation:
            modules += self.for_evaluation.modules
        return [name for name in modules if name]

    def import_source(self) -> None:
        """Import the environment's code, which a registration only names."""
        if isinstance(self.source, EnvSpec) and isinstance(self.source.entry_point, str):
            load_env_creator(self.source.entry_point)

    def make(self) -> gym.Env[Any, Any]:
        """A new Gymnasium environment inside its wrappers."""
        env = self._wrapped(self._make, _GYMNASIUM)
        return with_inner_action_bounds(env) if self.config.inner_action_bounds else env

    def make_game(self) -> Any:
        """A new PettingZoo environment inside its wrappers."""
        return self._wrapped(self._make_game, _PETTINGZOO)

    def _wrapped(self, make_bare: Callable[[], Any], api: _Api) -> Any:
        try:
            env = make_bare()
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
            for wrap, wrapper_config in zip(self.wrappers, self.config.wrappers, strict=False):
                env = _with_wrapper(env, wrap, wrapper_config, api)
            undo.pop_all()
        return env

    def with_first_wrappers(self, count: int) -> "EnvFactory":
        """A factory that applies only the first `count` wrappers, and expects no action mask."""
        unmasked = self.config.model_copy(update={"action_mask": False})
        return dataclasses.replace(self, config=unmasked, wrappers=self.wrappers[:count])

    def make_many(self, count: int) -> list[gym.Env[Any, Any]]:
        """`count` new environments. If making one fails, those before it are closed."""
        envs: list[gym.Env[Any, Any]] = []
        with contextlib.ExitStack() as undo:
            try:
                for _ in range(count):
                    env = self.make()
                    undo.callback(env.close)
                    envs.append(env)
            except EnvError as error:
                if not envs:
                    raise
                raise EnvError(
                    f"{error}\nThat was instance {len(envs) + 1} in one process. If it allows only "
                    "one, give rollout.envs and rollout.workers the same number"
                ) from error.__cause__
            undo.pop_all()
        return envs

    def _check_arguments(self) -> None:
        """Refuse `env.kwargs` that do not fit the signature of the environment's constructor."""
        maker = self.source
        kwargs = self.config.kwargs
        if isinstance(maker, EnvSpec):
            entry_point = maker.entry_point or ""
            # `gym.make` takes its own arguments out before it calls the constructor.
            make_parameters = inspect.signature(gym.make).parameters
            passed_on = {key: value for key, value in kwargs.items() if key not in make_parameters}
            kwargs = maker.kwargs | passed_on
            maker = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        try:
            inspect.signature(maker).bind(**kwargs)
        except TypeError as error:
            raise InputError(
                f"{self.config.id} cannot be made with env.kwargs {self.config.kwargs}: {error}"
            ) from None

    def _make(self) -> gym.Env[Any, Any]:
        """A new environment with its time limit, and without the configured wrappers."""
        config = self.config
        kwargs = resolved(config.kwargs)
        if isinstance(self.source, EnvSpec):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                return gym.make(self.source, config.max_episode_steps, True, **kwargs)
        env = self.source(**kwargs)
        if is_game(env):
            env.close()
            raise SeveralAgentsError(
                f"{config.id} is a PettingZoo environment, but this run has a single agent; give "
                "a gymnasium.Env, or start a new run"
            )
        if not isinstance(env, gym.Env):
            kind = "the class " + env.__name__ if inspect.isclass(env) else type(env).__name__
            raise InputError(
                f"env.id {config.id} returned {kind}; return a gymnasium.Env or a PettingZoo "
                "environment"
            )
        limit = config.max_episode_steps
        return gym.wrappers.TimeLimit(env, limit) if limit else env

    def _make_game(self) -> Any:
        """A new PettingZoo environment, without the configured wrappers."""
        env = None
        if not isinstance(self.source, EnvSpec):
            env = self.source(**resolved(self.config.kwargs))
        if not is_game(env):
            raise InputError(
                f"multi_agent is for a PettingZoo environment, and {self.config.id} is none; give "
                "a ParallelEnv or an AECEnv, or leave multi_agent out"
            )
        return env

    @property
    def has_vector_form(self) -> bool:
        """Whether the environment has a vector form of its own, and the config allows that."""
        config = self.config
        if not config.native_vector or config.problems or config.wrappers or config.action_mask:
            return False
        return isinstance(self.source, EnvSpec) and bool(self.source.vector_entry_point)

    def make_native(self, count: int) -> gym.vector.VectorEnv[Any, Any, Any] | None:
        """The environment's own vector form with `count` slots, if `has_vector_form`."""
        spec = self.source
        config = self.config
        if not self.has_vector_form:
            return None
        assert isinstance(spec, EnvSpec)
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
            # Each of these raises for a space that it cannot handle.
            SpaceTree(env.observation_space)
            check_action_space(env.action_space)
            if self.config.action_mask:
                mask_length(env.action_space)
            return env.observation_space, env.action_space

    @property
    def has_time_limit(self) -> bool:
        """Whether the config, a wrapper or the registration limits the length of an episode."""
        if self.config.max_episode_steps or gym.wrappers.TimeLimit in self.wrappers:
            return True
        if not isinstance(self.source, EnvSpec):
            return False
        return bool(self.source.max_episode_steps or self.source.kwargs.get(_ATARI_LIMIT))

    @property
    def success_return(self) -> float | None:
        """The return that counts as a success: the config's, or else the registered threshold."""
        if self.config.success_return is None and isinstance(self.source, EnvSpec):
            return self.source.reward_threshold
        return self.config.success_return


@dataclass(frozen=True)
class OneInstance(EnvFactory):
    """Gives the same environment each time, for a process that may have only one."""

    _instances: list[gym.Env[Any, Any]] = dataclasses.field(default_factory=list)
    """Empty, or the one environment. A list can be filled although the dataclass is frozen."""

    def make(self) -> gym.Env[Any, Any]:
        """The shared environment, in a wrapper whose `close` leaves it open."""
        if not self._instances:
            self._instances.append(super().make())
        return _Borrowed(self._instances[0])

    def close(self) -> None:
        """Close the shared environment, if it was made."""
        if self._instances:
            self._instances.pop().close()


class _Borrowed(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        """Leave the environment open for its next user."""


def _script_rules(config: Config) -> dict[str, Callable[..., Any]]:
    """The opponents and fixed policies that are functions of `__main__`, which no worker has."""
    players_by_key = config.multi_agent.fixed_players if config.multi_agent else {}
    return {
        name: import_callable(name, key)
        for key, players in players_by_key.items()
        for name in players
        if name.startswith("__main__:")
    }


def _registered(env_id: str, key: str) -> EnvSpec | Callable[..., Any]:
    """Gymnasium's or PettingZoo's registration of `env_id`, after importing what registers it."""
    module, _, name = env_id.rpartition(":")
    if module:  # Gymnasium's own form, `module:Name-v0`: importing registers the id.
        import_module(module, f"{key}.id")
    elif name not in gym.registry and re.match(r"ALE/|\w+NoFrameskip-", name):
        require_extra("atari", "ale_py")
        import_module("ale_py", f"{key}.id")
    if name in gym.registry:
        return gym.registry[name]
    game = registered_game(name, key)
    if game:
        return game
    versions = [spec.id for spec in gym.registry.values() if name == spec.id.rpartition("-v")[0]]
    raise InputError(
        f"{key}.id is {env_id}, which Gymnasium does not know."
        f"{did_you_mean(name, versions[-1:] or gym.registry)} "
        "For an environment of your own, give module:callable, and for one that a "
        f"package registers, package:{name}. PettingZoo's have ids such as classic/tictactoe-v3."
    )


def _with_wrapper(env: Any, wrap: Callable[..., Any], config: WrapperConfig, api: _Api) -> Any:
    """Apply one wrapper. A failure lies in its arguments, so it is an error that is not retried."""
    if api is _PETTINGZOO and inspect.isclass(wrap) and issubclass(wrap, gym.Wrapper):
        raise InputError(
            f"the wrapper {config.id} is Gymnasium's, and takes no PettingZoo environment; give "
            "one of PettingZoo's or SuperSuit's"
        )
    try:
        wrapped = wrap(env, **resolved(config.kwargs))
    except InputError:
        raise
    except FAILURES as error:
        raise InputError(
            f"the wrapper {config.id} cannot be made from the environment and the arguments "
            f"{config.kwargs}:\n{own_traceback(error)}"
        ) from None
    if not api.is_env(wrapped):
        raise InputError(
            f"the wrapper {config.id} returned {type(wrapped).__name__}; return {api.name}"
        )
    return wrapped


def env_error(doing: str, error: BaseException, who: str = "the environment") -> EnvError:
    """An error that carries the user's own traceback as text, without the package's frames.

    The message reads "`who` raised while `doing`".
    """
    return EnvError(f"{who} raised while {doing}:\n{own_traceback(error)}")
