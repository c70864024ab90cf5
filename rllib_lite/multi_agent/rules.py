"""Trying a user's function on some turns of a game, so that a mistake shows before training."""

import contextlib
import itertools
from collections.abc import Collection

from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import SpaceTree, is_maskable
from rllib_lite.control.rules import CheckedRule
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.multi_agent.games import open_game
from rllib_lite.multi_agent.games.base import all_legal
from rllib_lite.multi_agent.games.trial import random_steps

_STEPS = 8


def try_rule(rule: Rule, agents: Collection[str], factory: EnvFactory) -> None:
    """Call `rule` on the first turn that each of `agents` has in a few random steps."""
    untried = set(agents)
    with contextlib.closing(open_game(factory)) as game:
        for turns, _ in itertools.islice(random_steps(game, 0), _STEPS):
            for turn in turns:
                if turn.agent not in untried:
                    continue
                untried.remove(turn.agent)
                observation_space, action_space = game.spaces[turn.agent]
                leaves = list(turn.obs)
                mask_size = 0
                if is_maskable(action_space):
                    mask_size = mask_length(action_space)
                    leaves.append(all_legal(action_space) if turn.mask is None else turn.mask)
                tree = SpaceTree(observation_space, mask_size)
                CheckedRule(rule, tree, action_space).act(leaves, turn.agent)
