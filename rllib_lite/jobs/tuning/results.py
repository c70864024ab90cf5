"""What a search returns, as JSON values. docs/tuning.md explains each key."""

from typing import Any

from rllib_lite.jobs.sweeps import Member, label_of
from rllib_lite.jobs.tuning.confirmation import Confirmation, Retrained
from rllib_lite.jobs.tuning.folder import config_of, write_best_config
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.scores import metric_of
from rllib_lite.jobs.tuning.search import Search


def confirming_member(search: Search, trial: Trial, seed: int) -> Member:
    """The run that trains the settings of `trial` again with `seed`."""
    run_dir = search.storage.root / f"{trial.folder}-seed-{seed}"
    return Member(label_of(trial.values), config_of(search.config, trial, seed), run_dir)


def progress_of(search: Search) -> dict[str, Any]:
    """The search so far, with nothing confirmed."""
    finished = [trial for trial in search.best_first() if trial.status == "finished"]
    return {
        "tune_dir": str(search.storage.root),
        "metric": metric_of(search.config),
        "lower_is_better": search.sign < 0,
        "space": search.record.space,
        "trials": [_trial(search, trial) for trial in search.trials],
        "leading_trial": finished[0].number if finished else None,
        "why_fewer_trials": search.why_fewer,
        "confirmed": None,
        "best": None,
        "report": None,
    }


def conclude_search(search: Search, confirmation: Confirmation) -> dict[str, Any]:
    """Write best.yaml, and return the whole result."""
    users_own = confirmation.users_own
    winner = confirmation.winner
    confirmed = {
        "result": confirmation.result,
        "difference_interval": list(confirmation.interval) if confirmation.interval else None,
        "winner": _retrained(search, winner) if winner else None,
        "own": _retrained(search, users_own),
        "finalists": [_retrained(search, finalist) for finalist in confirmation.finalists],
        "fresh_episodes": all(scores.is_fresh for scores in users_own.by_seed.values()),
    }
    chosen = confirmation.best
    runs = [run for run in _retrained(search, chosen)["runs"] if run["score"] is not None]
    best_run = max(runs, key=lambda run: search.sign * run["score"], default=None)
    best_config = write_best_config(search.storage, config_of(search.config, chosen.trial))
    best = {
        "trial": chosen.trial.number,
        "settings": chosen.trial.values,
        "score": chosen.mean,
        "config": str(best_config),
        "run_dir": best_run["run_dir"] if best_run else None,
    }
    return progress_of(search) | {"confirmed": confirmed, "best": best}


def _trial(search: Search, trial: Trial) -> dict[str, Any]:
    return {
        "number": trial.number,
        "settings": trial.values,
        "status": trial.status,
        "score": trial.score,
        "reason": trial.reason,
        "iteration": trial.iteration,
        "env_steps": trial.env_steps,
        "run_dir": str(search.storage.root / trial.folder),
    }


def _retrained(search: Search, retrained: Retrained) -> dict[str, Any]:
    runs = []
    for seed, scores in retrained.by_seed.items():
        run = {
            "seed": seed,
            "score": scores.mean,
            "reason": scores.why_none if scores.mean is None else None,
            "run_dir": str(confirming_member(search, retrained.trial, seed).run_dir),
        }
        runs.append(run)
    trial = retrained.trial
    return {"trial": trial.number, "settings": trial.values, "score": retrained.mean, "runs": runs}
