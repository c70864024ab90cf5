"""A short trial of the user's environment and model.

Only a broken contract is refused. An exception from the environment may be passing, or peculiar
to this machine: the workers will tell.
"""

import contextlib
import itertools
import logging
import threading
import time
from dataclasses import dataclass

from rllib_lite.agents.base import Traits
from rllib_lite.base.spaces import Spaces, space_to_json
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import EnvError, InputError
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.checks.limits import check_sizes
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.verdict.baseline import rule_of
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.records import RunData
from rllib_lite.workers.agents import agent_for

_log = logging.getLogger(__name__)
_REPEATS, _REPEAT_SECONDS = 3, 1
_TRYING = threading.Lock()
"""An environment may allow one instance to a process, and a sweep opens runs in threads."""


@dataclass(frozen=True)
class Trial:
    factory: EnvFactory
    traits: Traits
    columns: PolicyColumns | None = None
    """Those that logged tables must have, if the policy has learned from a table before."""

    @property
    def both_spaces(self) -> Spaces | None:
        observation, action = self.traits.observation_space, self.traits.action_space
        return None if observation is None or action is None else (observation, action)

    @property
    def spaces(self) -> dict[str, object] | None:
        """As JSON, if the environment could be made and the agent goes by them."""
        if self.traits.observation_space is None:
            return None
        names = ("observation_space", "action_space")
        return {name: space_to_json(getattr(self.traits, name)) for name in names}


def look_at_environment(config: Config) -> Trial:
    """Make the one for evaluation, to catch a wrong id or argument and to read its spaces."""
    factory, traits = EnvFactory.of_run(config), Traits()
    with (
        contextlib.suppress(EnvError),
        contextlib.closing((factory.for_evaluation or factory).make()) as env,
    ):
        traits = Traits(getattr(env, "observation_space", None), getattr(env, "action_space", None))
    return Trial(factory, traits)


def try_out(
    config: Config,
    spaces: Spaces | None = None,
    columns: PolicyColumns | None = None,
    *,
    strict: bool = False,
) -> Trial:
    """The run's environment, tried with its agent and its source.

    `spaces` are those of a run that has begun. `columns` are those of a table that its policy
    takes already. With `strict`, an exception from the environment is raised, and not left for the
    workers to tell.
    """
    source = source_for(config)
    factory = source.environment(spaces, columns or {})
    traits = Traits()
    with _TRYING, _sparing(strict):
        traits = agent_for(config).checks.try_out(factory)
        source.check(traits)
    check_sizes(config, agent_for(config).checks.sizes(traits) | source.sizes(traits))
    return Trial(factory, traits, columns)


def try_episode(
    config: Config, factory: EnvFactory, problems: ProblemTable | None, *, strict: bool = False
) -> None:
    """Play the start of an episode, and then again to see whether its seed decides it."""
    if strict and factory.for_evaluation and not config.evaluation.problems:
        _repeats(config, factory.for_evaluation, problems, strict)
    if not config.env.exists or _repeats(config, factory, problems, strict):
        return
    for count, wrapper in reversed([*enumerate(config.env.wrappers)]):
        with contextlib.suppress(InputError):  # It may take the wrapper to make it playable.
            if _repeats(config, factory.with_first_wrappers(count), problems, strict=False):
                return _warn_of_wrapper(wrapper.id)
    _warn_of_ignored_seed(config)


def try_baseline_rule(config: Config, factory: EnvFactory, storage: Storage, data: RunData) -> None:
    """If `evaluation.baseline` is a function, call it on an episode of the evaluation."""
    rule = rule_of(config)
    if not rule:
        return
    problem = ProblemTable(storage.fetch(data.evaluation.file))[0] if data.evaluation else None
    with _TRYING, contextlib.suppress(EnvError):
        agent_for(config).checks.try_rule(rule, factory.for_evaluation or factory, problem)


def _sparing(strict: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if strict else contextlib.suppress(EnvError)


def _repeats(
    config: Config, factory: EnvFactory, problems: ProblemTable | None, strict: bool
) -> bool:
    episodes = agent_for(config).checks.trial_episodes(factory, problems)
    with _TRYING, _sparing(strict), contextlib.closing(episodes):
        first = next(episodes)
        deadline = time.monotonic() + _REPEAT_SECONDS
        for again in itertools.islice(episodes, _REPEATS):
            if again != first:
                return False
            if time.monotonic() > deadline:
                break
    return True


def _warn_of_wrapper(name: str) -> None:
    ours = {
        "NormalizeObservation": " Leave it out: model.normalize_observations does its work.",
        "NormalizeReward": " Leave it out: algorithm.normalize_rewards does its work.",
    }
    _log.warning(
        "The wrapper %s has a state of its own: with it, the same seed and actions gave another "
        "episode. That state is not saved, so resuming is not exact, and evaluation and an "
        "exported policy do without it.%s",
        name,
        ours.get(name.partition(":")[2], ""),
    )


def _warn_of_ignored_seed(config: Config) -> None:
    in_groups = config.rollout.mode == "groups" and config.rollout.group_size > 1
    _log.warning(
        "%s ignores its seed: the same seed and actions gave another episode. So %sresuming is "
        "not exact, and no two evaluations play the same episodes. To correct that, call "
        "super().reset(seed=seed) and draw all random numbers from self.np_random.",
        config.env.id,
        "a group's episodes start apart, which counts their luck as skill, " * in_groups,
    )
