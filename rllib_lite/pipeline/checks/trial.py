"""A short trial of the user's environment and model, in this process, before workers start.

Only a broken contract is refused. An exception from the environment may be transient, or peculiar
to this machine, so it is ignored here unless `strict` is set. The workers will report a real one.
"""

import contextlib
import faulthandler
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rllib_lite.agents.base import StepCost, Traits, TrialEpisode
from rllib_lite.base.interrupts import in_main_thread
from rllib_lite.base.spaces import Spaces, space_to_json
from rllib_lite.cluster.waiting import DeadlineError
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import EnvError, InputError, RunError
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.checks.limits import check_sizes
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.verdict.baseline import rule_of
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.records import RunData
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.hosts.deadlines import signal_deadline

_log = logging.getLogger(__name__)
_REPEATS = 3
"""How often an episode is replayed, to see whether its seed decides it."""
_REPEAT_SECONDS = 1
"""No further replay begins after this long, so that a slow environment does not hold up the run."""
_TRYING = threading.Lock()
"""Lets one trial run at a time. An environment may allow only one instance in a process, and a
sweep opens runs in threads."""
_GRACE_SECONDS = 10
"""A trial that is still frozen this long after its deadline ends the process."""
_LONGEST_SECONDS = 10**8
"""A longer deadline would overflow the timer."""


@dataclass(frozen=True)
class Trial:
    """What a trial has found: how to make the environment, and its and the model's traits."""

    factory: EnvFactory
    traits: Traits
    columns: PolicyColumns | None = None
    """The columns that logged tables must have, if the policy has learned from a table before."""

    @property
    def env_spaces(self) -> Spaces | None:
        """The observation and action spaces, or None unless both are known."""
        observation_space = self.traits.observation_space
        action_space = self.traits.action_space
        if observation_space is None or action_space is None:
            return None
        return observation_space, action_space

    @property
    def spaces(self) -> dict[str, object] | None:
        """The spaces as JSON, if the environment could be made and the agent uses its spaces."""
        if self.traits.observation_space is None:
            return None
        names = ("observation_space", "action_space")
        return {name: space_to_json(getattr(self.traits, name)) for name in names}


def look_at_environment(config: Config) -> Trial:
    """Make the evaluation's environment, to catch a wrong id or argument and read its spaces."""
    factory = EnvFactory.of_run(config)
    traits = Traits()
    with _trying(config), contextlib.suppress(EnvError):
        traits = agent_for(config).checks.look_at(factory.for_evaluation or factory)
    return Trial(factory, traits)


def try_out(
    config: Config,
    spaces: Spaces | None = None,
    columns: PolicyColumns | None = None,
    *,
    strict: bool = False,
) -> Trial:
    """Try the run's environment with its agent and its source, and check the memory needed.

    Args:
        config: The settings to try.
        spaces: The spaces of a run that has begun.
        columns: The columns of a table that the run's policy takes already.
        strict: Raise an exception from the environment, and do not leave it to the workers.
    """
    source = source_for(config)
    factory = source.environment(spaces, columns or {})
    traits = Traits()
    with _trying(config), _env_errors_ignored_unless(strict):
        traits = agent_for(config).checks.try_out(factory)
        source.check(traits)
    check_sizes(config, agent_for(config).checks.sizes(traits) | source.sizes(traits))
    return Trial(factory, traits, columns)


def try_episode(
    config: Config, factory: EnvFactory, problems: ProblemTable | None, *, strict: bool = False
) -> StepCost | None:
    """Play the start of an episode and replay it, and warn if its seed does not decide it.

    Returns what a step took, if one was taken. With `strict`, an exception from the environment is
    raised. The evaluation's environment is then tried too, unless it has its own problems.
    """
    if strict and factory.for_evaluation and not config.evaluation.problems:
        _replays(config, factory.for_evaluation, problems, strict)
    if not config.env.exists:
        return None
    episodes = _replays(config, factory, problems, strict)
    if not _are_alike(episodes):
        _warn_of_the_cause(config, factory, problems)
    return episodes[-1].step_cost if episodes else None


def _warn_of_the_cause(config: Config, factory: EnvFactory, problems: ProblemTable | None) -> None:
    """Take the wrappers off from the outside in, to find what makes an episode's replays differ."""
    wrappers = config.env.wrappers
    for count in reversed(range(len(wrappers))):
        with contextlib.suppress(InputError):  # The environment may be unplayable without it.
            if _are_alike(_replays(config, factory.with_first_wrappers(count), problems, False)):
                _warn_of_wrapper(wrappers[count].id)
                return
    _warn_of_ignored_seed(config)


def try_baseline_rule(config: Config, factory: EnvFactory, storage: Storage, data: RunData) -> None:
    """If `evaluation.baseline` is a function, call it on a first observation."""
    rule = rule_of(config)
    if not rule:
        return
    if config.ends_with_estimate:
        from rllib_lite.estimates.actors import try_rule_on_log  # Imports torch.

        with _trying(config):
            try_rule_on_log(rule, factory.spaces(), storage, data.logs[0])
        return
    problem = None
    if data.evaluation:
        problem = ProblemTable(storage.fetch(data.evaluation.file))[0]
    with _trying(config), contextlib.suppress(EnvError):
        agent_for(config).checks.try_rule(rule, factory.for_evaluation or factory, problem)


@contextlib.contextmanager
def _trying(config: Config) -> Iterator[None]:
    """Run a block of the user's code alone, and see that it cannot hang for ever.

    It has as long as a worker has for starting and for one collection. Then a signal interrupts it.
    That reaches neither native code nor another thread, so faulthandler's timer stands behind it,
    which prints where the code is stuck and ends the process.
    """
    seconds = config.faults.provision_seconds + config.faults.collect_seconds
    seconds = min(seconds, _LONGEST_SECONDS)
    with _TRYING, contextlib.ExitStack() as stack:
        faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=2)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        if not in_main_thread():
            yield
            return
        try:
            with signal_deadline(seconds, "the trial of the environment"):
                yield
        except DeadlineError as error:
            raise RunError(
                f"{error} of {seconds:g} s. If it is only slow, raise faults.provision_seconds"
            ) from None


def _env_errors_ignored_unless(strict: bool) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if strict else contextlib.suppress(EnvError)


def _replays(
    config: Config, factory: EnvFactory, problems: ProblemTable | None, strict: bool
) -> list[TrialEpisode]:
    """An episode and its replays, with the same seed and actions. An ignored error ends them."""
    played = []
    episodes = agent_for(config).checks.trial_episodes(factory, problems)
    with _trying(config), _env_errors_ignored_unless(strict), contextlib.closing(episodes):
        played.append(next(episodes))
        deadline = time.monotonic() + _REPEAT_SECONDS
        for replay in itertools.islice(episodes, _REPEATS):
            played.append(replay)
            if not _are_alike(played) or time.monotonic() > deadline:
                break
    return played


def _are_alike(episodes: list[TrialEpisode]) -> bool:
    return all(episode.shown == episodes[0].shown for episode in episodes[1:])


def _warn_of_wrapper(name: str) -> None:
    advice_by_class = {
        "NormalizeObservation": " Leave it out: model.normalize_observations does its work.",
        "NormalizeReward": " Leave it out: algorithm.normalize_rewards does its work.",
    }
    _log.warning(
        "The wrapper %s has a state of its own: with it, the same seed and actions gave another "
        "episode. That state is not saved, so resuming is not exact, and evaluation and an "
        "exported policy do without it.%s",
        name,
        advice_by_class.get(name.partition(":")[2], ""),
    )


def _warn_of_ignored_seed(config: Config) -> None:
    harm_to_groups = ""
    if config.rollout.mode == "groups" and config.rollout.group_size > 1:
        harm_to_groups = "a group's episodes start apart, which counts their luck as skill, "
    _log.warning(
        "%s ignores its seed: the same seed and actions gave another episode. So %sresuming is "
        "not exact, and no two evaluations play the same episodes. To correct that, call "
        "super().reset(seed=seed) and draw all random numbers from self.np_random.",
        config.env.id,
        harm_to_groups,
    )
