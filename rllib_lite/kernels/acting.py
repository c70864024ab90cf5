"""One step of many environment slots: the actor's forward pass, and sampling its actions.

Collectors call these through `control/playing/compiled_acting.py`. `layout.py` explains the arrays.
The noise is that of `policies/noise.py`, and tests/agents/test_acting.py holds the two equal.
"""

import math

import numba
import numpy as np
from numpy import float32, ndarray, uint64

from rllib_lite.kernels.compiling import (
    DoubleMatrix,
    FloatMatrix,
    Floats,
    Ints,
    Layers,
    Masks,
    entry,
    inner,
)
from rllib_lite.kernels.dense import forward, load
from rllib_lite.kernels.heads import HALF_LOG_2PI, mask_logits, softmax
from rllib_lite.kernels.layout import TILE

GREEDY = -1
"""Pass this to `act` as the noise key, to take the likeliest actions."""


@inner
def _splitmix(state: uint64, number: int) -> uint64:
    """SplitMix64 (Steele et al., 2014) at position `number` of the stream `state`."""
    state += uint64(0x9E3779B97F4A7C15) * uint64(number + 1)
    state = (state ^ (state >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> uint64(27))) * uint64(0x94D049BB133111EB)
    return state ^ (state >> uint64(31))


@inner
def _stream_of_step(key: int, episode: int, step: int) -> uint64:
    """The random stream of one step of one episode."""
    return _splitmix(_splitmix(uint64(key), episode), step)


@inner
def _uniform(stream: uint64, number: int) -> float:
    """The uniform random number at position `number` of `stream`. It is above 0 and below 1."""
    return (float(_splitmix(stream, number) >> uint64(12)) + 0.5) / 2.0**52


@entry(numba.int64, Ints, Ints, numba.int64, DoubleMatrix)
def fill_noise(key: int, episodes: ndarray, began: ndarray, time: int, noise: ndarray) -> None:
    """Fill each row of `noise` with the uniform numbers of that slot's step at `time`.

    `episodes` has the id of each slot's episode, and `began` the time at which that began.
    """
    for slot in range(len(noise)):
        stream = _stream_of_step(key, episodes[slot], time - began[slot])
        for number in range(noise.shape[1]):
            noise[slot, number] = _uniform(stream, number)


@entry(Layers, Floats, Floats, numba.boolean, FloatMatrix, Masks, FloatMatrix)
def network_outputs(
    layers: ndarray,
    weights: ndarray,
    activations: ndarray,
    is_tanh: bool,
    features: ndarray,
    masks: ndarray,
    outputs: ndarray,
) -> None:
    """Fill `outputs` with the network's outputs for `features`, with illegal actions ruled out."""
    for first in range(0, len(features), TILE):
        count = min(len(features) - first, TILE)
        for column in range(count):
            load(activations, features, first + column, column)
        out = forward(layers, weights, activations, count, is_tanh)
        for column in range(count):
            mask_logits(activations, out + column, masks, first + column)
            for output in range(outputs.shape[1]):
                outputs[first + column, output] = activations[out + column + output * TILE]


@entry(
    Layers, Floats, Floats, numba.boolean, Ints, Floats, numba.int64, Ints, Ints, numba.int64,
    FloatMatrix, Masks, FloatMatrix, FloatMatrix,
)  # fmt: skip
def act(
    layers: ndarray,
    weights: ndarray,
    activations: ndarray,
    is_tanh: bool,
    starts: ndarray,
    probs: ndarray,
    key: int,
    episodes: ndarray,
    began: ndarray,
    time: int,
    features: ndarray,
    masks: ndarray,
    actions: ndarray,
    notes: ndarray,
) -> None:
    """Run a categorical or Gaussian actor, and sample an action for each environment slot.

    Args:
        weights: For a Gaussian, these start with its log standard deviations.
        starts: Where the logits of each dimension of a discrete action start among the outputs,
            followed by their total number. Empty for a Gaussian.
        probs: A scratch buffer for one dimension's probabilities.
        key: Seeds the noise, together with the episode and the step in it. May be GREEDY.
        episodes: The id of each slot's episode.
        began: The `time` at which each slot's episode began.
        features: The network's inputs, [slots, features].
        masks: The legal actions, [slots, logits]. Has no columns if all are legal.
        actions: Gets the actions, [slots, dimensions]. Discrete ones count from 0.
        notes: Gets the log-probability and the entropy, [slots, 2].
    """
    is_discrete = len(starts) > 0
    for first in range(0, len(features), TILE):
        count = min(len(features) - first, TILE)
        for column in range(count):
            load(activations, features, first + column, column)
        out = forward(layers, weights, activations, count, is_tanh)

        for slot in range(first, first + count):
            first_output = out + slot - first
            stream = _stream_of_step(key, episodes[slot], time - began[slot])
            mask_logits(activations, first_output, masks, slot)
            log_prob = float32(0)
            entropy = float32(0)
            for dim in range(actions.shape[1]):
                if is_discrete:
                    first_logit = first_output + starts[dim] * TILE
                    options = starts[dim + 1] - starts[dim]
                    entropy += softmax(activations, first_logit, options, probs)
                    # Sampling walks along the options until their mass passes a uniform number.
                    choice = 0
                    mass_left = _uniform(stream, dim)
                    for option in range(options):
                        if key == GREEDY:
                            choice = option if probs[option] > probs[choice] else choice
                        elif mass_left > 0 and probs[option] > 0:
                            choice = option
                            mass_left -= probs[option]
                    actions[slot, dim] = choice
                    log_prob += activations[first_logit + choice * TILE]
                else:
                    # The Box-Muller transform makes a normal number of two uniform ones.
                    radius = math.sqrt(-2 * math.log(_uniform(stream, 2 * dim)))
                    angle = 2 * np.pi * _uniform(stream, 2 * dim + 1)
                    noise = float32(0) if key == GREEDY else float32(radius * math.cos(angle))
                    mean = activations[first_output + dim * TILE]
                    log_std = weights[dim]
                    actions[slot, dim] = mean + noise * math.exp(log_std)
                    log_prob -= float32(0.5) * noise * noise + log_std + HALF_LOG_2PI
                    entropy += float32(0.5) + log_std + HALF_LOG_2PI
            notes[slot, 0] = log_prob
            notes[slot, 1] = entropy
