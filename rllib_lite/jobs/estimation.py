"""Estimating a stored policy from a log: from its run's own, or from any other.

`open_evaluation` comes here for a run that has no environment, and for any run if it is given
`data`. A retraining job also estimates its champion here, in the model of the candidate's log.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from rllib_lite.base.spaces import Spaces, space_from_json
from rllib_lite.config import Config, load_config
from rllib_lite.config.sections.environment import NO_ENVIRONMENT, EnvConfig, EnvOverrides
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError, redacting_errors
from rllib_lite.jobs import scoring
from rllib_lite.offline import columns_of
from rllib_lite.offline.base import LogRequirements
from rllib_lite.pipeline.dependencies import Dependencies
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.verdict.estimating import estimate_on, fit_on
from rllib_lite.storage import Storage
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import ESTIMATES, estimate_name
from rllib_lite.storage.places import Location, Place
from rllib_lite.storage.records import Baseline, Checkpoint, EvaluationSummary, File
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN, Fitted
from rllib_lite.storage.state_files import PolicySpec, copy_weights, read_policy_spec
from rllib_lite.workers.placement import Placement
from rllib_lite.workers.provisioning import Workers


class EstimationJob:
    """The `ScoringJob` that estimates a checkpoint. `fit` gives the model of the log."""

    def __init__(
        self,
        config: Config,
        storage: Storage,
        workers: Workers,
        fit: Callable[[], Fitted],
        checkpoint: Checkpoint,
        baseline: Baseline | None,
        results: str,
        owner: str,
    ) -> None:
        self.config = config
        self.owner = owner
        self.workers = workers
        self.iteration = checkpoint.iteration
        self._storage = storage
        self._fit = fit
        self._weights = checkpoint.weights
        self._baseline = baseline
        self._results = results

    def score(self) -> EvaluationSummary:
        """Fit the model unless the run has it, and estimate the policy in it."""
        fitted = self._fit()
        if not fitted.has_rewards:
            raise InputError(
                "the log has no rewards, so there is no return to estimate. Name their column in "
                "offline.columns.reward, or train again with evaluation.env.id set"
            )
        workers = self.workers.evaluators
        estimate = estimate_on(workers, fitted, self._weights, self._baseline, self._results)
        return EvaluationSummary(
            iteration=self.iteration,
            episodes=estimate.episodes,
            mean_return=None,
            return_interval=None,
            success_rate=None,
            info={},
            failed_episodes=0,
            estimate=estimate.summary(),
            compared_with=estimate.compared_with,
            compared_by=ESTIMATED_RETURN,
            results=str(self._storage.root / estimate.results.path) if estimate.results else None,
            video=None,
        )


def other_log(
    config: Config,
    data: Location | None,
    columns: Mapping[str, Any] | str | None,
    encoding: str | None,
) -> OfflineConfig | None:
    """The `offline` section that reads `data`, if that is given. It takes after the run's own."""
    if data is None:
        if columns:
            raise InputError("columns are those of a log; give that as data too")
        return None
    settings = config.model_dump(include={"offline": {"holdout", "memory_mib", "columns"}})
    settings = settings["offline"] or {}
    settings |= {"data": str(data), "data_encoding": encoding}
    overrides = []
    if isinstance(columns, str):
        overrides = ["offline.columns={}", f"offline.columns={columns}"]
    elif columns:
        settings["columns"] = dict(columns)
    return load_config({"offline": settings, "algorithm": {"type": "bc"}}, *overrides).offline


@contextlib.contextmanager
def open_estimation(
    history: History,
    policy_run: History,
    checkpoint: Checkpoint,
    log: OfflineConfig | None,
    named: Place | None,
) -> Iterator[EstimationJob]:
    """Check the request and read any other `log`, before anything slow starts.

    Args:
        history: The run that gives the settings, the baseline and by default the log.
        policy_run: That same run, or a champion that is to be estimated in its model.
        checkpoint: The checkpoint of `policy_run` to estimate.
        log: Where another log is, and how to read it.
        named: The path by which the user has named `policy_run`, if any.
    """
    is_rival = policy_run is not history
    config = _without_environment(history.config, log)
    with redacting_errors(), contextlib.ExitStack() as stack:
        scratch = f"{ESTIMATES}/.{secrets.token_hex(8)}"
        storage = scoring.writable(history.storage, scratch)
        stack.callback(storage.remove, scratch)
        # The weights are copied, because a live run deletes its older checkpoints.
        name = f"{scratch}/weights"
        weights = copy_weights(policy_run.storage, checkpoint.weights, storage, name)
        spec = read_policy_spec(storage.fetch(weights))
        spaces = _spaces_of(spec)
        if is_rival:
            _check_same_inputs(spec, history)

        code = Dependencies.of(config).modules | scoring.code_of_baseline(config)
        reason = "an estimate takes one core"
        placement = Placement(0, 0, reason, in_worker_process=config.rollout.workers != 0)
        factory = EnvFactory.of_run(config)
        team = Workers(config, storage, factory, placement, code=code, has_learner=False)
        stack.callback(team.release)

        fit: Callable[[], Fitted]
        stored = None if log else _stored_model(history, storage, scratch)
        if stored:
            fit = stored.model_copy
        else:
            if log:
                is_guess = policy_run.config.guesses_action_space
                wanted = LogRequirements(
                    spaces, masks=False, rewards=True, bounds_are_guessed=is_guess
                )
                logs = _import(storage, scratch, log, wanted, spec)
            else:
                logs = _own_logs(history, storage, scratch)
            fit = partial(fit_on, team.evaluators, logs, spaces, f"{scratch}/model")

        label = f"evaluate-{checkpoint.iteration:06}"
        if is_rival:
            label = f"champion-{policy_run.storage.root.name}"
        elif log:
            label += f"-{source_for(config).digests()['offline.data'][:8]}"
        yield EstimationJob(
            config,
            storage,
            team,
            fit,
            checkpoint.model_copy(update={"weights": weights}),
            None if is_rival else scoring.stored_baseline(history, storage, scratch),
            estimate_name(label),
            scoring.owner_of(policy_run.storage.root, named),
        )
        team.release(gently=True)


def _without_environment(config: Config, log: OfflineConfig | None) -> Config:
    """The run's config with `log` as its data, and none of the simulator's code, if it had one."""
    evaluation = config.evaluation.model_copy(update={"env": EnvOverrides(), "problems": None})
    changes = {"env": EnvConfig(id=NO_ENVIRONMENT), "evaluation": evaluation}
    if log:
        changes["offline"] = log
    return config.model_copy(update=changes)


def _spaces_of(spec: PolicySpec) -> Spaces:
    if "action_space" not in spec:
        whose = "several agents" if "members" in spec else "a language model"
        raise InputError(f"{whose} cannot be estimated from a log; leave data out")
    if spec["action_mask"]:
        raise InputError("a policy with env.action_mask cannot be estimated from a log")
    return space_from_json(spec["observation_space"]), space_from_json(spec["action_space"])


def _check_same_inputs(spec: PolicySpec, history: History) -> None:
    """Refuse a champion whose observations or actions mean something else than the run's."""
    run_spaces = history.inputs.env_spaces
    assert run_spaces
    shapes = [space.shape for space in _spaces_of(spec)]
    if shapes != [space.shape for space in run_spaces] or spec["columns"] != history.data.columns:
        raise InputError(
            "the champion has learned from other columns than the candidate, so the two cannot be "
            "compared. Keep offline.columns as they were, or give the job another name"
        )


def _stored_model(history: History, storage: Storage, scratch: str) -> Fitted | None:
    """The model that the run has fitted at its end, unless it has none or that is damaged."""
    if not history.estimate:
        return None
    fitted = history.estimate.fitted
    if not fitted.model:
        return fitted
    if history.storage.damage(fitted.model):
        return None
    model = scoring.within(storage, history, fitted.model, f"{scratch}/model")
    return fitted.model_copy(update={"model": model})


def _own_logs(history: History, storage: Storage, scratch: str) -> list[File]:
    logs = history.data.logs
    damage = next(filter(None, map(history.storage.damage, logs)), None)
    if damage:
        raise InputError(f"{damage}. Give the log to estimate from as data")
    return [scoring.within(storage, history, file, f"{scratch}/{file.path}") for file in logs]


def _import(
    storage: Storage, scratch: str, log: OfflineConfig, wanted: LogRequirements, spec: PolicySpec
) -> list[File]:
    from rllib_lite.offline.importing import import_logs  # Imports torch.

    return list(import_logs(storage, log, wanted, columns_of(log, spec["columns"]), f"{scratch}/"))
