"""Policies of random shapes, observations for them, and one step of acting on either path."""

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import strategies as st

from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.control.playing.acting import PlainActor, Positions
from rllib_lite.control.playing.compiled_acting import compiled_actor
from rllib_lite.policies.policy import Policy

DISCRETE = st.builds(spaces.Discrete, st.integers(1, 20), start=st.integers(-2, 2))
MULTI_DISCRETE = st.builds(
    spaces.MultiDiscrete, st.lists(st.integers(1, 5), min_size=1, max_size=3)
)
BOX = st.builds(spaces.Box, st.just(-1), st.sampled_from([1, 4]), st.tuples(st.integers(1, 18)))


@st.composite
def policies(draw, head="usual"):
    actions = draw(
        {"usual": DISCRETE | MULTI_DISCRETE | BOX, "values": DISCRETE, "squashed": BOX}[head]
    )
    observations = draw(
        st.builds(spaces.Box, st.just(-9), st.just(9), st.tuples(st.integers(1, 70)))
        | st.builds(spaces.Discrete, st.integers(2, 9))
    )
    model = ModelConfig(
        hidden=draw(st.lists(st.integers(1, 130), max_size=3)),
        activation=draw(st.sampled_from(["tanh", "relu"])),
    )
    is_masked = not isinstance(actions, spaces.Box) and draw(st.booleans())
    policy = Policy(
        observations, actions, model, draw(st.booleans()), is_masked=is_masked, head=head
    )
    torch.manual_seed(0)
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return policy


def observations_for(policy, rows):
    space, rng = policy.observation_space, np.random.default_rng(rows)
    obs = [
        np.float32(rng.normal(size=(rows, *space.shape)))
        if space.shape
        else rng.integers(space.n, size=rows)
    ]
    if policy.is_masked:
        obs.append(rng.random((rows, policy.distribution.size)) < 0.6)
        obs[-1][
            :, np.cumsum(np.ravel(getattr(policy.action_space, "nvec", obs[-1].shape[1]))) - 1
        ] = True
    return obs


@torch.no_grad()
def played(policy, obs, episode_ids, noise_key, *, is_plain=False):
    """The actions at step 3 of these episodes, and their log-probabilities and entropies."""
    positions = Positions(episode_ids, np.full(len(episode_ids), -3))
    actor = PlainActor(policy, positions, []) if is_plain else compiled_actor(policy, positions)
    notes = np.zeros((len(episode_ids), actor.width), np.float32)
    actor.begin(noise_key)
    actions = actor.act(obs, 0, notes).copy()
    assessed = actor.assess(torch.from_numpy(notes), torch.from_numpy(actions))
    return actions, torch.stack(assessed, 1).numpy()
