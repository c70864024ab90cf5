"""Filming one evaluation episode of a control policy, as a GIF.

The episode is played in an environment of its own, which is made with `render_mode="rgb_array"`.
"""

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

MOST_STEPS = 1000
_LONGEST_SIDE = 480
"""Larger frames are shrunk to this many pixels."""
_DEFAULT_FPS = 30
_SHORTEST_FRAME_MS = 20
"""Browsers slow a GIF with shorter frames down."""


def film(factory: EnvFactory, policy: Policy, episode: Episode, path: Path) -> None:
    """Play `episode` greedily, for at most 1,000 steps, and save its frames at `path`."""
    with contextlib.closing(rendering(factory).make()) as env:
        save_gif(factory, env.metadata, _frames(env, policy, episode), path)


def rendering(factory: EnvFactory) -> EnvFactory:
    """A factory of the same environments, whose `render` returns a picture."""
    # Rendering to an array needs no screen or speaker, but pygame looks for both.
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    source = factory.source
    if not isinstance(source, gym.envs.registration.EnvSpec):
        # Before it is made, since a class that cannot render may not take `render_mode`.
        _check_renders(factory, getattr(source, "metadata", None))
    kwargs = factory.config.kwargs | {"render_mode": "rgb_array"}
    return dataclasses.replace(factory, config=factory.config.model_copy(update={"kwargs": kwargs}))


def save_gif(
    factory: EnvFactory, metadata: dict[str, Any], frames: Iterator[np.ndarray], path: Path
) -> None:
    """Save the `frames` of an environment of `factory`, at the speed that its `metadata` gives."""
    _check_renders(factory, metadata)
    try:
        images = [_shrunk(frame) for frame in frames]
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"a video of {factory.config.id} needs a package: {error}") from None
    except FAILURES as error:
        raise env_error("being filmed", error) from error
    frame_ms = max(1000 / (metadata.get("render_fps") or _DEFAULT_FPS), _SHORTEST_FRAME_MS)
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=frame_ms, loop=0)


def _check_renders(factory: EnvFactory, metadata: dict[str, Any] | None) -> None:
    if metadata is not None and "rgb_array" not in metadata.get("render_modes", ()):
        raise InputError(
            f"{factory.config.id} cannot be filmed: it needs the argument render_mode, and "
            "rgb_array in metadata['render_modes']"
        )


def _frames(env: Any, policy: Policy, episode: Episode) -> Iterator[np.ndarray]:
    """The picture after the reset, and after each step."""
    options = {"problem": episode.problem.row} if episode.problem else None
    obs, info = env.reset(seed=episode.seed, options=options)
    yield env.render()
    for _ in range(MOST_STEPS):
        mask = mask_of(env, obs, info or {}) if policy.is_masked else None
        action = policy.act(obs, action_mask=mask)
        obs, _, terminated, truncated, info = env.step(action)
        yield env.render()
        if terminated or truncated:
            return


def _shrunk(frame: np.ndarray) -> Image.Image:
    """`frame` at no more than the longest side, and with a GIF's palette."""
    image = Image.fromarray(frame)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)
