"""Fitting the model of a run's logs, unless the logs cannot support an estimate."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch

from rllib_lite.base.seeds import derive_seed
from rllib_lite.base.spaces import Spaces, is_nested
from rllib_lite.errors import counted
from rllib_lite.estimates.model.features import MOST_ONE_HOT
from rllib_lite.estimates.model.log_model import LogModel, fit_log_model
from rllib_lite.estimates.steps import FlatSpace, Steps, read_steps
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import is_held_out_log
from rllib_lite.storage.records import File
from rllib_lite.storage.records.estimates import Fitted

FEWEST_HELD_OUT = 5
FEWEST_TO_FIT = 20
"""An estimate needs so many whole episodes to start from, and so many to fit the models to."""
MOST_COLUMNS = 256
MOST_STEPS_IN_AN_EPISODE = 10_000
_LEAST_VARIETY = 0.02
"""The share of logged actions that must differ from the usual one on their observation."""


class Fit(NamedTuple):
    """The outcome of fitting: the record for the journal, and the model unless there is none."""

    record: Fitted
    model: LogModel | None = None


def fit(
    storage: Storage, logs: Sequence[File], spaces: Spaces, seed: int, memory_mib: int
) -> Generator[None, None, Fit]:
    """Fit a model to the batches `logs`, and yield after each round of updates.

    Args:
        storage: Where the batches are.
        logs: The files to learn from, and the held-out ones.
        spaces: The observation space and the action space of the batches.
        seed: The run's seed.
        memory_mib: About how much memory the steps may take.
    """
    observations = FlatSpace(spaces[0], "obs")
    actions = FlatSpace(spaces[1], "action")
    columns = len(observations.names) + len(actions.names)
    if is_nested(spaces[1]):
        return Fit(Fitted(doubt="An estimate takes no Dict or Tuple actions. Flatten them."))
    if columns > MOST_COLUMNS:
        doubt = (
            f"A step has {columns:,} numbers, and an estimate takes up to {MOST_COLUMNS}. Log "
            "fewer, such as features in place of images."
        )
        return Fit(Fitted(doubt=doubt))

    most_steps = memory_mib * 2**20 // (64 * columns + 4 * MOST_ONE_HOT)
    held_out_files = [file for file in logs if is_held_out_log(file.path)]
    training_files = [file for file in logs if not is_held_out_log(file.path)]
    training = read_steps(storage, training_files, observations, actions, most_steps)
    held_out = None
    if held_out_files:
        held_out = read_steps(storage, held_out_files, observations, actions, most_steps)
    if not training.rewards.any():
        return Fit(Fitted(has_rewards=False))
    doubt_about_log = _doubt_about_log(training, held_out)
    if doubt_about_log:
        returns = training.returns
        if held_out:
            returns = torch.cat([returns, held_out.returns])
        logged_return = None if returns.isnan().all() else float(returns.nanmean())
        return Fit(Fitted(doubt=doubt_about_log, logged_return=logged_return))

    assert held_out
    rng = torch.Generator().manual_seed(derive_seed(seed, "log model"))
    is_label = observations.is_label + actions.is_label
    model = yield from fit_log_model(training, held_out, is_label, rng)
    logged_return = float(model.held_out.returns.mean())
    return Fit(Fitted(doubt=_doubt_about_variety(model), logged_return=logged_return), model)


def _doubt_about_log(training: Steps, held_out: Steps | None) -> str | None:
    """Why no model is worth fitting, if that is so."""
    to_fit = int(training.is_whole.sum())
    to_start_from = int(held_out.is_whole.sum()) if held_out else 0
    if to_fit < FEWEST_TO_FIT or to_start_from < FEWEST_HELD_OUT:
        return (
            f"The log has {counted(to_fit + to_start_from, 'whole episode')}, with "
            f"{to_start_from:,} held out. An estimate needs {FEWEST_TO_FIT} to learn from and "
            f"{FEWEST_HELD_OUT} held out. Log more, cut a long process into episodes such as "
            "weeks, or raise offline.holdout."
        )
    if (training.actions == training.actions[0]).all():
        return (
            "The log takes the same action in every step, so it cannot show what another would "
            "do. Log a tenth of the steps with a random action."
        )
    assert held_out
    longest = int(torch.cat([training.lengths, held_out.lengths]).max())
    if longest > MOST_STEPS_IN_AN_EPISODE:
        return (
            f"An episode has {longest:,} steps, and an estimate takes up to "
            f"{MOST_STEPS_IN_AN_EPISODE:,}. Cut the log into shorter episodes."
        )
    return None


def _doubt_about_variety(model: LogModel) -> str | None:
    """A doubt if the observation all but decides the logged action."""
    steps = model.held_out
    variety = model.behaviour.variety(steps.obs, steps.time, steps.actions)
    if variety >= _LEAST_VARIETY:
        return None
    return (
        "The log has no variety in its actions: on the same observation it takes the same one in "
        f"{1 - variety:.1%} of its steps. So it cannot show what another would do. Log a tenth of "
        "the steps with a random action."
    )
