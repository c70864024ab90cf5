"""One step of many environment slots: the actor's forward pass, and sampling.

The noise is that of `policies/noise.py`, and tests/agents/test_acting.py holds the two equal.
"""

import math

import numba
import numpy as np
from numpy import float32, ndarray, uint64

from rllib_lite.kernels.compiling import Floats, Ints, Table, entry, inner
from rllib_lite.kernels.dense import forward, load
from rllib_lite.kernels.heads import HALF_LOG_2PI, rule_out, softmax
from rllib_lite.kernels.layout import TILE

GREEDY = -1
"""In place of a key."""


@inner
def _mixed(state: uint64, number: int) -> uint64:
    """SplitMix64 (Steele et al., 2014) at position `number` of the stream `state`."""
    state += uint64(0x9E3779B97F4A7C15) * uint64(number + 1)
    state = (state ^ (state >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> uint64(27))) * uint64(0x94D049BB133111EB)
    return state ^ (state >> uint64(31))


@inner
def _uniform(stream: uint64, number: int) -> float:
    """Above 0 and below 1."""
    return (float(_mixed(stream, number) >> uint64(12)) + 0.5) / 2.0**52


@entry(numba.int64, Ints, Ints, numba.int64, numba.float64[:, ::1])
def fill_noise(key: int, episodes: ndarray, began: ndarray, time: int, noise: ndarray) -> None:
    """Fill each row of `noise` with the uniform numbers of that slot's step at `time`."""
    for slot in range(len(noise)):
        stream = _mixed(_mixed(uint64(key), episodes[slot]), time - began[slot])
        for number in range(noise.shape[1]):
            noise[slot, number] = _uniform(stream, number)


@entry(numba.int64[:, ::1], Floats, Floats, numba.boolean, Table, numba.boolean[:, ::1], Table)
def network_outputs(
    layers: ndarray,
    weights: ndarray,
    values: ndarray,
    is_tanh: bool,
    features: ndarray,
    masks: ndarray,
    outputs: ndarray,
) -> None:
    """Fill `outputs` with the network's outputs for `features`, with illegal actions ruled out."""
    for first in range(0, len(features), TILE):
        count = min(len(features) - first, TILE)
        for column in range(count):
            load(values, features, first + column, column)
        out = forward(layers, weights, values, count, is_tanh)
        for column in range(count):
            rule_out(values, out + column, masks, first + column)
            for output in range(outputs.shape[1]):
                outputs[first + column, output] = values[out + column + output * TILE]


@entry(
    numba.int64[:, ::1], Floats, Floats, numba.boolean, Ints, Floats, numba.int64, Ints, Ints,
    numba.int64, Table, numba.boolean[:, ::1], Table, Table,
)  # fmt: skip
def act(
    layers: ndarray,
    weights: ndarray,
    values: ndarray,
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
    """Fill `actions`, and `notes` with the log-probability and the entropy of each.

    A slot's noise derives from `key`, its episode, and the steps since that `began`.
    """
    for first in range(0, len(features), TILE):
        count = min(len(features) - first, TILE)
        for column in range(count):
            load(values, features, first + column, column)
        out = forward(layers, weights, values, count, is_tanh)
        for slot in range(first, first + count):
            at, log_prob, entropy = out + slot - first, float32(0), float32(0)
            stream = _mixed(_mixed(uint64(key), episodes[slot]), time - began[slot])
            rule_out(values, at, masks, slot)
            for part in range(actions.shape[1]):
                if len(starts):
                    own, options = at + starts[part] * TILE, starts[part + 1] - starts[part]
                    entropy += softmax(values, own, options, probs)
                    pick, left = 0, _uniform(stream, part)
                    for option in range(options):
                        if key == GREEDY:
                            pick = option if probs[option] > probs[pick] else pick
                        elif left > 0 and probs[option] > 0:
                            pick, left = option, left - probs[option]
                    actions[slot, part] = pick
                    log_prob += values[own + pick * TILE]
                else:
                    radius = math.sqrt(-2 * math.log(_uniform(stream, 2 * part)))
                    noise = float32(radius * math.cos(2 * np.pi * _uniform(stream, 2 * part + 1)))
                    noise = float32(0) if key == GREEDY else noise
                    actions[slot, part] = values[at + part * TILE] + noise * math.exp(weights[part])
                    log_prob -= float32(0.5) * noise * noise + weights[part] + HALF_LOG_2PI
                    entropy += float32(0.5) + weights[part] + HALF_LOG_2PI
            notes[slot, 0], notes[slot, 1] = log_prob, entropy
