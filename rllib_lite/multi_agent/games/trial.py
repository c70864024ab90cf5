"""Playing a game at random before a run starts, to check it and to see what kind of game it is.

The seeds and the number of steps are fixed, so the findings are the same on any machine.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.agents.base import StepCost, Traits, TrialEpisode
from rllib_lite.base.masks import is_in_observation
from rllib_lite.base.spaces import Spaces, SpaceTree, is_maskable, option_counts
from rllib_lite.control.step_timing import USUAL_EPISODE_STEPS, LeastTimes
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.multi_agent.games import open_game
from rllib_lite.multi_agent.games.base import Game, Outcome, Turn

_LEAST_STEPS = 200
_MOST_STEPS = 3000
FEWEST_EPISODES = 4
"""The whole episodes that a trial waits for. Fewer may have the same sum of returns by chance."""
_FEWEST_REWARDED_STEPS = 20
"""The steps with a reward that a trial waits for. They show which agents are on one side."""
_REPLAYED_STEPS = 8


@dataclass
class RandomEpisode:
    """An episode of random actions, or the beginning of one."""

    returns: dict[str, float] = field(default_factory=dict)
    rewards: list[dict[str, float]] = field(default_factory=list)
    """The rewards of each step, for the agents that were in the game or have got one."""
    turns: int = 0
    has_ended: bool = False


@dataclass(frozen=True, kw_only=True)
class GameTraits(Traits):
    """What a trial has found. The two spaces of `Traits` are Dicts with an entry for each agent."""

    spaces: dict[str, Spaces]
    masked: frozenset[str]
    """The agents that get action masks."""
    state_space: Space[Any] | None
    """The space of `env.state()`, or None if the environment has no such method."""
    is_turn_based: bool
    episodes: list[RandomEpisode]

    @property
    def global_state_space(self) -> Space[Any]:
        """The space of what central critics see: `env.state()`, or else all observations."""
        space = self.observation_space if self.state_space is None else self.state_space
        assert space is not None
        return space

    @property
    def global_state_size(self) -> int:
        """How many numbers that is."""
        return sum(
            math.prod(leaf.space.shape) for leaf in SpaceTree(self.global_state_space).leaves
        )

    @property
    def episode_steps(self) -> float:
        """The mean length of the random episodes that have ended, or infinity if none has."""
        lengths = [len(episode.rewards) for episode in self.episodes if episode.has_ended]
        return sum(lengths) / len(lengths) if lengths else math.inf

    @property
    def has_rewards(self) -> bool:
        """Whether random play has earned any agent a reward."""
        return any(any(step.values()) for episode in self.episodes for step in episode.rewards)

    @property
    def turns_per_step(self) -> float:
        """How many agents act in one step, on average."""
        steps = sum(len(episode.rewards) for episode in self.episodes)
        return sum(episode.turns for episode in self.episodes) / steps


def try_game(factory: EnvFactory) -> GameTraits:
    """Play random episodes of the game that `factory` makes."""
    with contextlib.closing(open_game(factory)) as game:
        masked = {agent for agent, (obs, _) in game.spaces.items() if is_in_observation(obs)}
        if factory.config.action_mask:
            masked = set(game.spaces)
        game.is_on_trial = True
        episodes = _random_episodes(game, masked)
        game.reset(0)
        return GameTraits(
            observation_space=spaces.Dict([(name, obs) for name, (obs, _) in game.spaces.items()]),
            action_space=spaces.Dict([(name, act) for name, (_, act) in game.spaces.items()]),
            spaces=game.spaces,
            masked=frozenset(agent for agent in masked if is_maskable(game.spaces[agent][1])),
            state_space=_state_space(game),
            is_turn_based=game.is_turn_based,
            episodes=episodes,
        )


def _random_episodes(game: Game, masked: set[str]) -> list[RandomEpisode]:
    """Play for a trial's steps, and add the agents that get a mask in them to `masked`."""
    episodes: list[RandomEpisode] = []
    steps = 0
    rewarded_steps = 0
    for seed in itertools.count():
        episode = RandomEpisode()
        episodes.append(episode)
        for turns, outcome in random_steps(game, seed):
            masked.update(turn.agent for turn in turns if turn.mask is not None)
            episode.turns += len(turns)
            episode.rewards.append(outcome.rewards)
            episode.has_ended = game.is_over
            for agent, reward in outcome.rewards.items():
                episode.returns[agent] = episode.returns.get(agent, 0.0) + reward
            rewarded_steps += any(outcome.rewards.values())
            steps += 1
            whole_episodes = seed + episode.has_ended
            is_enough = (
                rewarded_steps >= _FEWEST_REWARDED_STEPS and whole_episodes >= FEWEST_EPISODES
            )
            if steps >= (_LEAST_STEPS if is_enough else _MOST_STEPS):
                return episodes
    raise AssertionError("unreachable")


def random_steps(game: Game, seed: int) -> Iterator[tuple[list[Turn], Outcome]]:
    """Play an episode with random legal actions. Yields the turns and the outcome of each step.

    An outcome has a reward of zero for just those agents that were in the game and got none.
    """
    rng = np.random.default_rng(seed)
    samplers: dict[str, Any] = {}
    game.reset(seed)
    while not game.is_over:
        turns = game.turns
        actions = []
        for turn in turns:
            if turn.agent not in samplers:
                # A copy, since the environment may draw from its own space.
                samplers[turn.agent] = copy.deepcopy(game.spaces[turn.agent][1])
                samplers[turn.agent].seed(int(rng.integers(2**31)))
            actions.append(_random_action(samplers[turn.agent], turn.mask))
        zeros = dict.fromkeys(game.agents, 0.0)
        outcome = game.step(actions)
        earned = {agent: reward for agent, reward in outcome.rewards.items() if reward}
        yield turns, Outcome(zeros | earned, outcome.departures)


def _random_action(space: Any, mask: np.ndarray | None) -> Any:
    if mask is None:
        action = space.sample()
    else:
        masks_by_entry = np.split(mask, np.cumsum(option_counts(space))[:-1])
        picks = [space.np_random.choice(np.flatnonzero(legal)) for legal in masks_by_entry]
        action = (np.reshape(picks, space.shape) + space.start).astype(space.dtype)
    return int(action) if isinstance(space, spaces.Discrete) else action


def _state_space(game: Game) -> Space[Any] | None:
    """The environment's `state_space`, or else a Box in the shape of what `state()` returns."""
    try:
        state = game.env.state()
    except Exception:  # Only a central critic needs it, and that can do with the observations.
        return None
    declared = getattr(game.env, "state_space", None)
    if isinstance(declared, Space):
        return declared
    if isinstance(state, np.ndarray) and state.size and state.dtype.kind in "biuf":
        return spaces.Box(-np.inf, np.inf, state.shape, np.float32)
    return None


def trial_episodes(factory: EnvFactory) -> Generator[TrialEpisode, None, None]:
    """Play the same reset and random actions again and again, and yield what each showed."""
    with contextlib.closing(open_game(factory)) as game:
        times = LeastTimes()
        while True:
            steps = random_steps(game, 0)
            shown: list[object] = []
            for number in range(_REPLAYED_STEPS):
                turns, outcome = times.timed(number, partial(next, steps))
                shown += [leaf.tobytes() for turn in turns for leaf in turn.obs]
                shown.append(outcome.rewards)
                if game.is_over:
                    break
            cost = StepCost(
                seconds=fmean(times.seconds.values()),
                cpu_seconds=fmean(times.cpu_seconds.values()),
                episode_steps=game.time if game.is_over else USUAL_EPISODE_STEPS,
            )
            yield TrialEpisode(shown, cost)


def check_same_agents(training: dict[str, Spaces], evaluation: dict[str, Spaces]) -> None:
    """Refuse an `evaluation.env` whose agents are not those of training."""
    if list(training) != list(evaluation):
        raise InputError(
            f"possible_agents is {list(training)!r:.200} in training, but "
            f"{list(evaluation)!r:.200} with evaluation.env; give both the same"
        )
