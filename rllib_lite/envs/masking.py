"""Finding an environment's action mask, wherever it keeps it."""

from typing import Any

import gymnasium as gym
import numpy as np

from rllib_lite.base.masks import MASK, flat_mask, is_in_observation
from rllib_lite.envs.contract import ContractViolation, Info
from rllib_lite.envs.factory import env_error
from rllib_lite.errors import FAILURES

_METHOD = "action_masks"


def mask_of(env: gym.Env[Any, Any], obs: Any, info: Info) -> np.ndarray:
    """The flat action mask for the next step, given what the last reset or step returned.

    The mask is looked for in the observation, then in `info`, then from `env.action_masks()`.
    """
    if is_in_observation(env.observation_space):
        mask = obs.get(MASK)
    elif MASK in info:
        mask = info[MASK]
    elif env.has_wrapper_attr(_METHOD):
        try:
            mask = env.get_wrapper_attr(_METHOD)()
        except FAILURES as error:
            raise env_error(f"running {_METHOD}()", error) from error
    else:
        raise ContractViolation(
            f'gave no action mask; put one in info["{MASK}"] or in the observation, give the '
            f"environment a method {_METHOD}(), or set env.action_mask=false"
        )
    try:
        return flat_mask(mask, env.action_space)
    except ValueError as error:
        raise ContractViolation(f"gave {error}") from None
