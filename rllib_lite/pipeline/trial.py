"""A short trial of the user's environment and model, before any cluster starts.

Only a broken contract is refused. An exception from the environment may be passing, or peculiar
to this machine: the workers will tell.
"""

import contextlib

from rllib_lite.agents import agent_for
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import EnvError
from rllib_lite.pipeline.sources import source_for
from rllib_lite.problems.table import Problem


def find_environment(config: Config) -> EnvFactory:
    """The run's environment, made once to catch a wrong id or argument."""
    factory = EnvFactory.find(config.env)
    with contextlib.suppress(EnvError):
        factory.make().close()
    return factory


def try_out(config: Config) -> EnvFactory:
    """The run's environment, tried with its agent and its source."""
    factory = EnvFactory.find(config.env)
    with contextlib.suppress(EnvError):
        source_for(config).check(agent_for(config).try_out(factory))
    return factory


def try_episode(config: Config, factory: EnvFactory, problem: Problem | None) -> None:
    with contextlib.suppress(EnvError):
        agent_for(config).try_episode(factory, problem)
