"""A GIF of one evaluation episode."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from rllib_lite.agents.episodes import Episode
from rllib_lite.envs.factory import EnvFactory, env_error
from rllib_lite.envs.masking import mask_of
from rllib_lite.errors import FAILURES, InputError
from rllib_lite.policies.policy import Policy

_MOST_STEPS, _MOST_SIDE = 1000, 480
_SHORTEST_FRAME_MS = 20
"""Browsers slow a GIF with shorter frames down."""


def film(factory: EnvFactory, policy: Policy, episode: Episode, path: Path) -> None:
    """Play the policy greedily, for at most 1,000 steps."""
    # Rendering to an array needs no screen or speaker, but pygame looks for both.
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    source = factory.source
    if not isinstance(source, gym.envs.registration.EnvSpec):
        _check_renders(factory, getattr(source, "metadata", None))
    kwargs = factory.config.kwargs | {"render_mode": "rgb_array"}
    config = factory.config.model_copy(update={"kwargs": kwargs})
    with contextlib.closing(dataclasses.replace(factory, config=config).make()) as env:
        _check_renders(factory, env.metadata)
        try:
            first, *rest = (_shrunk(frame) for frame in _frames(env, policy, episode))
        except gym.error.DependencyNotInstalled as error:
            raise InputError(f"a video of {config.id} needs a package: {error}") from None
        except FAILURES as error:
            raise env_error("being filmed", error) from error
        duration = max(1000 / (env.metadata.get("render_fps") or 30), _SHORTEST_FRAME_MS)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)


def _check_renders(factory: EnvFactory, metadata: dict[str, Any] | None) -> None:
    if metadata is not None and "rgb_array" not in metadata.get("render_modes", ()):
        raise InputError(
            f"{factory.config.id} cannot be filmed: it needs the argument render_mode, and "
            "rgb_array in metadata['render_modes']"
        )


def _frames(env: Any, policy: Policy, episode: Episode) -> Iterator[np.ndarray]:
    options = {"problem": episode.problem.row} if episode.problem else None
    obs, info = env.reset(seed=episode.seed, options=options)
    yield env.render()
    for _ in range(_MOST_STEPS):
        mask = mask_of(env, obs, info or {}) if policy.is_masked else None
        obs, _, terminated, truncated, info = env.step(policy.act(obs, action_mask=mask))
        yield env.render()
        if terminated or truncated:
            return


def _shrunk(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame)
    image.thumbnail((_MOST_SIDE, _MOST_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
