"""Two players take one to three stones from a heap in turns. Whoever takes the last one wins."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Stones(AECEnv):
    metadata = {"name": "stones"}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(22)  # The stones that are left.

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.stones = int(np.random.default_rng(seed).integers(10, 22))
        self.agents = list(self.possible_agents)
        self.agent_selection = "player_0"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self._show_legal_moves()

    def observe(self, agent):
        return self.stones

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            self._was_dead_step(action)
            return
        other = "player_1" if player == "player_0" else "player_0"
        self.stones -= action
        self._clear_rewards()
        self._cumulative_rewards[player] = 0
        if self.stones == 0:
            self.rewards = {player: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
        self._accumulate_rewards()
        self.agent_selection = other
        self._show_legal_moves()

    def _show_legal_moves(self):
        legal = np.array([1, 2, 3]) <= self.stones
        self.infos = {agent: {"action_mask": legal} for agent in self.agents}


def greedy(stones):
    """A rule to beat, which takes as many stones as it may."""
    return min(stones, 3)
