"""`Estimator`: the work of fitting and estimating, which runs in a collector's process."""

from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np
import torch

from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.seeds import derive_seed
from rllib_lite.base.spaces import Spaces
from rllib_lite.config import Config
from rllib_lite.errors import InputError
from rllib_lite.estimates import details, judging
from rllib_lite.estimates.actors import PolicyActor, RuleActor
from rllib_lite.estimates.fitting import Fit, fit
from rllib_lite.estimates.judging import Played
from rllib_lite.estimates.model.log_model import FIT_ROUNDS
from rllib_lite.estimates.model.storing import model_bytes, read_model
from rllib_lite.estimates.playing import Act, logged_behaviour, play
from rllib_lite.estimates.results import write_returns
from rllib_lite.estimates.steps import FlatSpace
from rllib_lite.policies.policy import Policy, seeded
from rllib_lite.storage import Storage
from rllib_lite.storage.records import File
from rllib_lite.storage.records.estimates import Estimate, Fitted


class Estimator:
    """Fits the model of a log, a round at a time, and estimates policies in it.

    Args:
        config: The run's settings.
        storage: Where the logs, the model and the weights are.
        load_policy: Gives the policy of a weights file.
    """

    def __init__(
        self, config: Config, storage: Storage, load_policy: Callable[[File], Policy]
    ) -> None:
        self._config = config
        self._storage = storage
        self._load_policy = load_policy
        self._fitting: Generator[None, None, Fit] | None = None
        self._rounds = 0

    def begin_fit(self, logs: Sequence[File], spaces: Spaces) -> None:
        """Drop any fit that is under way, and prepare one to the batches `logs`."""
        config = self._config
        assert config.offline
        self._fitting = fit(self._storage, logs, spaces, config.seed, config.offline.memory_mib)
        self._rounds = 0

    def continue_fit(self, name: str) -> Fitted | float:
        """Do one round, and return the share done. At the end, store the model as `name`."""
        assert self._fitting
        try:
            with seeded(derive_seed(self._config.seed, "log model", self._rounds)):
                next(self._fitting)
        except StopIteration as end:
            record, model = end.value
            if model is None:
                return record
            return record.model_copy(
                update={"model": self._storage.write(name, model_bytes(model))}
            )
        self._rounds += 1
        return self._rounds / FIT_ROUNDS

    @torch.no_grad()
    def estimate(
        self, fitted: Fitted, weights: File, baseline: Rule | File | None, name: str
    ) -> Estimate:
        """Estimate the policy in `weights` and any `baseline`. The returns are stored as `name`."""
        assert fitted.model
        seed = self._config.seed
        model = read_model(self._storage.fetch(fitted.model))
        policy = self._load_policy(weights)

        def played_by(act: Act) -> Played:
            with seeded(derive_seed(seed, "model in an estimate")):
                return play(model, act, seed)

        played = played_by(self._actor(policy))
        behaviour = played_by(logged_behaviour(model, seed)).returns
        logged = model.held_out.returns.numpy()
        estimate = judging.against_log(fitted, played, behaviour, logged)
        returns = {
            "estimated_return": played.returns,
            "behaviour_return": behaviour,
            "logged_return": np.broadcast_to(logged, behaviour.shape),
        }
        if baseline:
            try:
                rival = played_by(self._baseline_actor(baseline, policy))
            except InputError as error:  # A rule need not bear every state that a model makes up.
                doubt = f"The baseline cannot be played in the model: {error}"
                estimate = estimate.model_copy(update={"baseline_doubt": doubt})
            else:
                estimate = judging.with_baseline(estimate, played, rival)
                returns["baseline_return"] = rival.returns

        observations = FlatSpace(policy.observation_space, "obs", policy.columns)
        actions = FlatSpace(policy.action_space, "action", policy.columns)
        differences = details.action_differences(model, PolicyActor(policy), observations, actions)
        additions = {
            "results": self._storage.write(name, partial(write_returns, returns)),
            "column_errors": details.column_errors(model, observations),
            "action_differences": differences,
        }
        return estimate.model_copy(update=additions)

    def _actor(self, policy: Policy) -> Act:
        if self._config.evaluation.deterministic:
            return PolicyActor(policy)
        return PolicyActor(policy, derive_seed(self._config.seed, "evaluation sampling"))

    def _baseline_actor(self, baseline: Rule | File, policy: Policy) -> Act:
        if isinstance(baseline, Rule):
            return RuleActor(baseline, policy, clips=not self._config.guesses_action_space)
        rival = self._load_policy(baseline)
        if rival.columns and policy.columns and rival.columns != policy.columns:
            raise InputError(
                f"evaluation.baseline has learned from the columns {rival.columns}, and this run "
                f"from {policy.columns}; give a run with the same ones, in the same order"
            )
        return self._actor(rival)
