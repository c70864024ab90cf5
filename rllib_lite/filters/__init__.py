"""Scoring groups of episodes and keeping those worth training on."""

from rllib_lite.config.sections.filtering import RolloutFilterConfig
from rllib_lite.filters.reward_filter import RewardRolloutFilter
from rllib_lite.filters.scores import Group

__all__ = ["Group", "RewardRolloutFilter", "RolloutFilterConfig"]
