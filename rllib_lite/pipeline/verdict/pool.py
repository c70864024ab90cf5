"""How the members of a competitive run's pool, and its last weights, do against each other."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from rllib_lite.agents.stand_ins import Reference
from rllib_lite.pipeline.verdict.judge import Judge
from rllib_lite.pipeline.verdict.pairing import head_to_head
from rllib_lite.storage.records import Tournament

if TYPE_CHECKING:
    from rllib_lite.pipeline.run import Run


def tournament(run: Run, referee: Judge) -> Tournament | None:
    """Have each member play all earlier ones, on the episodes of a periodic evaluation."""
    checkpoint = run.checkpoint
    if not checkpoint.pool:
        return None
    members = checkpoint.pool | {checkpoint.iteration: checkpoint.weights}
    episodes = run.config.evaluation.episodes or run.scorer.final_count
    leads = np.zeros((len(members), len(members)))
    earlier: dict[str, Reference] = {}
    for row, (iteration, weights) in enumerate(members.items()):
        member = Reference(weights.digest, weights)
        if earlier:
            plan = run.scorer.plan(checkpoint.iteration, checkpoint.weights, episodes)
            plan = dataclasses.replace(plan, opponents=dict(earlier))
            results = run.storage.fetch(referee.results_of("pool", member, plan))
            for column, name in enumerate(earlier):
                games = head_to_head(results, name)
                assert games is not None
                leads[row, column] = np.mean(games.our_returns - games.their_returns)
        earlier[str(iteration)] = member
    return Tournament(iterations=list(members), episodes=episodes, leads=(leads - leads.T).tolist())
