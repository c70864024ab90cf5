"""A vector environment whose members run out of data, each in its own time."""

import contextlib
import copy
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, utils

from rllib_lite.envs.backends import Calls, Inline, Subprocesses
from rllib_lite.envs.members import EnvFn, EnvRunner, StepReply
from rllib_lite.errors import InputError, did_you_mean

_BACKENDS = ("inline", "subprocess", "shared_memory")


class LogWriter:
    """Hears of a pass, in the caller's process. Override the hooks that you need."""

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

    With `nan_sentinel`, an observation that passes `check_nan_observation` counts as `Exhausted`.
    `context` is a start method of `multiprocessing`.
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
        self.num_envs = count = len(env_fns)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        many = isinstance(loggers, list | tuple) or loggers is None
        self._loggers: list[Any] = list(loggers or ()) if many else [loggers]  # type: ignore[arg-type]
        self._live, self._in_pass = np.zeros(count, bool), False
        processes = multiprocessing.get_context(context)
        self._shared: Any = _share(env_fns, processes) if backend == "shared_memory" else None
        members = [EnvRunner(at, fn, nan_sentinel, self._shared) for at, fn in enumerate(env_fns)]
        self._backend = Inline(members) if backend == "inline" else Subprocesses(members, processes)
        self.closed = False
        with self._closing_on_error():
            self._adopt_spaces(self._backend.call("make", dict.fromkeys(range(count), ())))

    def _adopt_spaces(self, found: dict[int, Any]) -> None:
        for index, pair in found.items():
            if pair != found[0]:
                raise InputError(
                    f"environment {index} has the spaces {pair}, but environment 0 has {found[0]}"
                )
        self.single_observation_space, self.single_action_space = space, actions = found[0]
        self.observation_space = utils.batch_space(space, self.num_envs)
        self.action_space = utils.batch_space(actions, self.num_envs)
        sampler = copy.deepcopy(space)
        sampler.seed(0)
        self._latest = [sampler.sample()] * self.num_envs
        for index, obs in enumerate(self._latest) if self._shared is not None else ():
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
            self._tell("on_env_all_ready")
            obs, *_, infos = self._run("reset", {at: (own, options) for at, own in enumerate(seed)})
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Takes an action for every environment, and ignores those of the exhausted ones."""
        self._check_open()
        if not self._live.any():
            raise gym.error.ResetNeeded("no environment is live; call reset to begin a pass")
        each = list(utils.iterate(self.action_space, actions))
        if len(each) != self.num_envs:
            raise InputError(
                f"step got {len(each)} actions; give {self.num_envs}, one for each environment, "
                "live or not"
            )
        with self._closing_on_error():
            return self._run("step", {at: (each[at],) for at in self._live.nonzero()[0].tolist()})

    def _run(self, command: str, calls: Calls) -> Any:
        replies: dict[int, StepReply] = self._backend.call(command, calls)
        rewards, infos = np.zeros(self.num_envs), {}  # type: ignore[var-annotated]
        stepped, terminated, truncated = np.zeros((3, self.num_envs), bool)
        for at, reply in replies.items():
            self._live[at], info = reply.live, reply.reset_info
            if reply.live:
                self._latest[at] = reply.obs
            if step := reply.step:
                stepped[at], rewards[at] = True, step.reward
                terminated[at], truncated[at] = step.terminated, step.truncated
                ending = {"final_obs": step.final_obs, "final_info": step.info}
                info = info | ending if step.done else step.info
            infos = self._add_info(infos, info, at)
        obs = self._observations()
        if self._loggers:
            self._log(replies, list(utils.iterate(self.observation_space, obs)))
        if not self._live.any():
            self._end_pass()
        return obs, rewards, terminated, truncated, infos | {"live": self.live, "stepped": stepped}

    def _add_info(
        self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int
    ) -> Any:
        """Gymnasium lets the first value fix an entry's dtype, so 0 would turn 0.75 into 0."""
        for key, value in env_info.items():
            held = vector_infos.get(key)
            if isinstance(held, np.ndarray) and isinstance(value, int | float | np.number):
                vector_infos[key] = held.astype(np.result_type(held, np.asarray(value)))
        return super()._add_info(vector_infos, env_info, env_num)

    def _observations(self) -> Any:
        space, count = self.single_observation_space, self.num_envs
        if self._shared is not None:
            return copy.deepcopy(utils.read_from_shared_memory(space, self._shared, count))
        room: Any = utils.create_empty_array(space, count)
        return utils.concatenate(space, self._latest, room)

    def _log(self, replies: dict[int, StepReply], obs: list[Any]) -> None:
        for at, reply in replies.items():
            if step := reply.step:
                seen = step.final_obs if step.done else obs[at]
                self._tell("on_env_step", at, seen, step.reward, step.done, step.info)
            if reply.live and (step is None or step.done):
                self._tell("on_env_reset", at, obs[at])

    def _tell(self, hook: str, *args: Any) -> None:
        for logger in self._loggers:
            getattr(logger, hook)(*args)

    def _end_pass(self) -> None:
        self._live[:] = False
        if self._in_pass:
            self._in_pass = False
            self._tell("on_env_all_done")

    def _check_open(self) -> None:
        if self.closed:
            raise gym.error.ClosedEnvironmentError("this FiniteVectorEnv is closed; make a new one")

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """After a failure some members are a step ahead of the others, so none can go on."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close_extras(self, **kwargs: Any) -> None:
        self.closed, self._shared = True, None
        with contextlib.closing(self._backend):
            self._end_pass()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _share(env_fns: Sequence[EnvFn], processes: Any) -> Any:
    """Memory for the observations. It has no name, so not even kill -9 can leave it behind."""
    with contextlib.closing(EnvRunner(0, env_fns[0], False)) as probe:
        space, _ = probe.run("make")
    try:
        return utils.create_shared_memory(space, len(env_fns), processes)
    except (TypeError, gym.error.CustomSpaceError):
        raise InputError(
            f"{space} cannot be put in shared memory; use the backend subprocess"
        ) from None
