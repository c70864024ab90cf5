"""A short trial of the user's environment and model, before any cluster starts.

Only a broken contract is refused. An exception from the environment may be passing, or peculiar
to this machine: the workers will tell.
"""

import contextlib
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.lanes import SeparateLanes
from rllib_lite.envs.pool import PoolLanes
from rllib_lite.envs.text.session import Session
from rllib_lite.errors import EnvError, InputError
from rllib_lite.import_strings import require_extra
from rllib_lite.problems.table import Problem


def find_environment(config: Config) -> EnvFactory:
    """The run's environment, made once to catch a wrong id, argument or space."""
    factory = EnvFactory.find(config.env)
    with contextlib.suppress(EnvError):
        if config.language:
            factory.make().close()
            return factory
        space, _ = factory.spaces()
        if config.env.backend == "envpool":
            PoolLanes(factory, 1)
        if config.dynamics and not (
            isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
        ):
            raise InputError(
                f"dynamics predict the change of a Box of floats, but {config.env.id} observes "
                f"{space}; wrap it so that it does, or set dynamics=null"
            )
    return factory


def try_episode(config: Config, factory: EnvFactory, problem: Problem | None) -> None:
    """A reset and a step. The session or the lanes check what those return."""
    if config.language:  # No step: what answer to give is not known, and scoring it may cost.
        with contextlib.suppress(EnvError), contextlib.closing(factory.make()) as env:
            Session(env, 0, problem, 0)
        return
    with contextlib.suppress(EnvError), contextlib.closing(SeparateLanes(factory, 1)) as lanes:
        lanes.action_space.seed(0)
        lanes.reset(0, 0, problem)
        lanes.step(np.array([lanes.action_space.sample()]), np.ones(1, bool))


def try_model(config: Config, factory: EnvFactory) -> None:
    if config.language:
        _find_language_model(config.language.model)
    if not config.model.id:
        return
    # Imported here, since the flow's process otherwise does without torch.
    from rllib_lite.policies.policy import Policy
    from rllib_lite.policies.trial import ModelTrial

    with contextlib.suppress(EnvError):
        policy = Policy.for_run(config, factory.spaces())
        ModelTrial(policy, config.model.id, config.algorithm.has_critic).run()
        dynamics = config.dynamics
        if dynamics and dynamics.train_policy_on == "imagined" and policy.initial_state():
            raise InputError(
                f"{config.model.id} is recurrent, but an imagined rollout starts in mid-episode, "
                "with no state; set dynamics.train_policy_on=real"
            )


def _find_language_model(name: str) -> None:
    require_extra("llm", "transformers", "peft")
    import huggingface_hub as hub

    if Path(name, "config.json").is_file():
        return
    try:
        if not isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
            hub.hf_hub_download(name, "config.json")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"language.model is {name}, which is no folder with a config.json, and the hub does "
            f"not give it either ({cause:.200})"
        ) from None
