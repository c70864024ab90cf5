"""A vector environment whose environments run out of data, each in its own time.

Users step it themselves to play a data set exactly once. `members.py` runs one of its
environments, and `backends.py` decides in which process.
"""

import contextlib
import copy
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, utils

from rllib_lite.envs.finite.backends import Calls, Inline, Subprocesses
from rllib_lite.envs.finite.members import EnvFn, EnvRunner, StepReply
from rllib_lite.errors import InputError, did_you_mean

_BACKENDS = ("inline", "subprocess", "shared_memory")


class LogWriter:
    """Callbacks for a pass over the data, run in the caller's process. Override those you need."""

    def on_env_all_ready(self) -> None:
        """A pass begins."""

    def on_env_reset(self, env_id: int, obs: Any) -> None:
        """An episode begins."""

    def on_env_step(
        self, env_id: int, obs: Any, rew: float, done: bool, info: dict[str, Any]
    ) -> None:
        """A step was taken. If `done`, `obs` is the episode's last observation."""

    def on_env_all_done(self) -> None:
        """The pass is over: every environment is exhausted, one failed, or it was given up."""


class FiniteVectorEnv(VectorEnv[Any, Any, Any]):
    """`reset` begins a pass, which lasts until every environment has raised `Exhausted`.

    An episode that ends is reset within the same step. `infos["live"]` marks the environments
    that await an action and `infos["stepped"]` those that took this step. What the others show
    is valid for the space and means nothing. docs/problems.md has an example.

    Args:
        env_fns: A function that makes each environment.
        backend: "inline" runs the environments in this process, and "subprocess" each in its own.
            "shared_memory" is like "subprocess", and passes observations through shared memory.
        loggers: One `LogWriter` or several, which are told of every reset and step.
        nan_sentinel: Whether an observation that passes `check_nan_observation` counts as
            `Exhausted`.
        context: A start method of `multiprocessing`.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        backend: Literal["inline", "subprocess", "shared_memory"] = "inline",
        loggers: LogWriter | Sequence[LogWriter] | None = None,
        *,
        nan_sentinel: bool = False,
        context: str | None = None,
    ) -> None:
        self.closed = True  # Until there is something to close.
        if backend not in _BACKENDS:
            raise InputError(
                f"backend is {backend!r}; give one of {', '.join(_BACKENDS)}."
                + did_you_mean(str(backend), _BACKENDS)
            )
        if not env_fns or not all(map(callable, env_fns)):
            raise InputError(
                "env_fns must hold one or more functions that each make an environment"
            )
        self.num_envs = len(env_fns)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._loggers: list[Any] = []
        if isinstance(loggers, list | tuple):
            self._loggers.extend(loggers)
        elif loggers is not None:
            self._loggers.append(loggers)
        self._live = np.zeros(self.num_envs, bool)
        self._in_pass = False

        process_context = multiprocessing.get_context(context)
        self._shared: Any = None
        if backend == "shared_memory":
            self._shared = _shared_observations(env_fns, process_context)
        runners = [
            EnvRunner(index, env_fn, nan_sentinel, self._shared)
            for index, env_fn in enumerate(env_fns)
        ]
        self._backend = (
            Inline(runners) if backend == "inline" else Subprocesses(runners, process_context)
        )
        self.closed = False
        with self._closing_on_error():
            spaces_by_env = self._backend.call("make", dict.fromkeys(range(self.num_envs), ()))
            self._adopt_spaces(spaces_by_env)

    def _adopt_spaces(self, spaces_by_env: dict[int, Any]) -> None:
        """Take on the observation and action space, which all environments must agree on."""
        first_spaces = spaces_by_env[0]
        for index, spaces in spaces_by_env.items():
            if spaces != first_spaces:
                raise InputError(
                    f"environment {index} has the spaces {spaces}, "
                    f"but environment 0 has {first_spaces}"
                )
        self.single_observation_space, self.single_action_space = first_spaces
        space = self.single_observation_space
        self.observation_space = utils.batch_space(space, self.num_envs)
        self.action_space = utils.batch_space(self.single_action_space, self.num_envs)

        # An environment that is exhausted from the start must still show a valid observation.
        sampler = copy.deepcopy(space)
        sampler.seed(0)
        self._latest_obs = [sampler.sample()] * self.num_envs
        if self._shared is not None:
            for index, obs in enumerate(self._latest_obs):
                utils.write_to_shared_memory(space, index, obs, self._shared)

    @property
    def live(self) -> np.ndarray:
        """Which environments await an action. The pass is over when none does."""
        return self._live.copy()

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Begin a pass. With one `seed`, environment i gets seed + i."""
        self._check_open()
        count = self.num_envs
        if not isinstance(seed, Sequence):
            seed = [None if seed is None else int(seed) + index for index in range(count)]
        if len(seed) != count:
            raise InputError(f"seed has {len(seed)} entries; give one number, or {count}")
        self._end_pass()
        with self._closing_on_error():
            self._in_pass = True
            self._notify("on_env_all_ready")
            calls = {index: (env_seed, options) for index, env_seed in enumerate(seed)}
            obs, _, _, _, infos = self._run("reset", calls)
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Takes an action for every environment, and ignores those of the exhausted ones."""
        self._check_open()
        if not self._live.any():
            raise gym.error.ResetNeeded("no environment is live; call reset to begin a pass")
        env_actions = list(utils.iterate(self.action_space, actions))
        if len(env_actions) != self.num_envs:
            raise InputError(
                f"step got {len(env_actions)} actions; give {self.num_envs}, one for each "
                "environment, live or not"
            )
        with self._closing_on_error():
            live_indices = self._live.nonzero()[0].tolist()
            return self._run("step", {index: (env_actions[index],) for index in live_indices})

    def _run(self, command: str, calls: Calls) -> Any:
        """Reset or step the environments in `calls`, and batch their replies as `step` does."""
        replies: dict[int, StepReply] = self._backend.call(command, calls)
        rewards = np.zeros(self.num_envs)
        infos: dict[str, Any] = {}
        stepped, terminated, truncated = np.zeros((3, self.num_envs), bool)
        for index, reply in replies.items():
            self._live[index] = reply.live
            if reply.live:
                self._latest_obs[index] = reply.obs
            info = reply.reset_info
            step = reply.step
            if step:
                stepped[index] = True
                rewards[index] = step.reward
                terminated[index] = step.terminated
                truncated[index] = step.truncated
                if step.done:
                    info = info | {"final_obs": step.final_obs, "final_info": step.info}
                else:
                    info = step.info
            infos = self._add_info(infos, info, index)
        obs = self._observations()
        if self._loggers:
            self._log(replies, list(utils.iterate(self.observation_space, obs)))
        if not self._live.any():
            self._end_pass()
        return obs, rewards, terminated, truncated, infos | {"live": self.live, "stepped": stepped}

    def _add_info(
        self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int
    ) -> Any:
        """Add one environment's info to the batch, widening an entry's dtype where it must.

        Gymnasium lets the first value fix an entry's dtype, so 0 would turn 0.75 into 0.
        """
        for key, value in env_info.items():
            batched = vector_infos.get(key)
            if isinstance(batched, np.ndarray) and isinstance(value, int | float | np.number):
                vector_infos[key] = batched.astype(np.result_type(batched, np.asarray(value)))
        return super()._add_info(vector_infos, env_info, env_num)

    def _observations(self) -> Any:
        """A new batch of every environment's latest observation."""
        space = self.single_observation_space
        if self._shared is not None:
            return copy.deepcopy(utils.read_from_shared_memory(space, self._shared, self.num_envs))
        batch: Any = utils.create_empty_array(space, self.num_envs)
        return utils.concatenate(space, self._latest_obs, batch)

    def _log(self, replies: dict[int, StepReply], obs: list[Any]) -> None:
        for index, reply in replies.items():
            step = reply.step
            if step:
                next_obs = step.final_obs if step.done else obs[index]
                self._notify("on_env_step", index, next_obs, step.reward, step.done, step.info)
            if reply.live and (step is None or step.done):
                self._notify("on_env_reset", index, obs[index])

    def _notify(self, hook: str, *args: Any) -> None:
        for logger in self._loggers:
            getattr(logger, hook)(*args)

    def _end_pass(self) -> None:
        self._live[:] = False
        if self._in_pass:
            self._in_pass = False
            self._notify("on_env_all_done")

    def _check_open(self) -> None:
        if self.closed:
            raise gym.error.ClosedEnvironmentError("this FiniteVectorEnv is closed; make a new one")

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Close on any failure, since some environments are then a step ahead of the others."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close_extras(self, **kwargs: Any) -> None:
        """End the pass, and close the environments. Gymnasium's `close` calls this."""
        self.closed = True
        self._shared = None
        with contextlib.closing(self._backend):
            self._end_pass()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _shared_observations(env_fns: Sequence[EnvFn], process_context: Any) -> Any:
    """Memory for the observations. It has no name, so not even kill -9 can leave it behind."""
    with contextlib.closing(EnvRunner(0, env_fns[0], nan_sentinel=False)) as probe:
        space, _ = probe.run("make")
    try:
        return utils.create_shared_memory(space, len(env_fns), process_context)
    except (TypeError, gym.error.CustomSpaceError):
        raise InputError(
            f"{space} cannot be put in shared memory; use the backend subprocess"
        ) from None
