"""Grouping runs into settings, and the statistics that compare settings.

A `Setting` is the runs that differ only in their seed. `find_runs` reads the runs, `gather` groups
them, and `winners` names the best setting. `html/comparison.py` shows the results.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rllib_lite.arguments.credentials import without_credentials
from rllib_lite.arguments.placeholders import comparable
from rllib_lite.base.intervals import mean_interval
from rllib_lite.config.sections.environment import EnvConfig
from rllib_lite.errors import InputError
from rllib_lite.estimates.results import read_returns
from rllib_lite.pipeline.dependencies import stored_fingerprint
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.verdict.pairing import read_scores
from rllib_lite.reports.labels import differing_keys, labels_of
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CANDIDATES, JOURNAL
from rllib_lite.storage.places import Place
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN

_RESAMPLES = 2000
_MOST_EPISODES = 1000
"""A bootstrap resample draws at most this many of a seed's episodes, to bound the cost."""
_MOST_POINTS = 400
"""A curve is thinned to this many points."""
_IGNORED_KEYS = {"name", "seed", "version", "cluster", "faults", "loggers"}
"""Runs that differ only in these config keys belong to the same setting."""
_ENV_RULES = {"kwargs", "wrappers", "max_episode_steps"}
"""The keys of `env` that can make scores on one environment id incomparable."""


@dataclass(frozen=True)
class Curve:
    """A metric over training: its mean, minimum and maximum across seeds, at each `x`."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Setting:
    """Runs that differ in nothing but their seed."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values
        """What the runs were trained with, as JSON text by dotted key."""
        self.name = ""
        """A short text that tells this setting from the others. `gather` sets it."""
        self.label = ""
        """The name, behind the setting's number if there are several settings."""
        self.runs: list[History] = []
        """One run for each seed."""
        self.repeats: list[History] = []
        """Further runs of a seed that is in `runs`. They add no evidence, and do not count."""
        self._scores: dict[str, dict[int, np.ndarray]] = {}

    def add(self, run: History) -> None:
        """Add a run. If its seed is there already, the run that has come further counts."""
        self._scores.clear()
        for index, existing in enumerate(self.runs):
            if existing.config.seed != run.config.seed:
                continue
            if _how_far(run) > _how_far(existing):
                self.runs[index] = run
                self.repeats.append(existing)
            else:
                self.repeats.append(run)
            return
        self.runs.append(run)

    @property
    def judged_on(self) -> EnvConfig:
        """The environment in which the runs are evaluated."""
        config = self.runs[0].config
        return config.evaluation.env.applied_to(config.env)

    @property
    def task(self) -> str:
        """The evaluation environment's id. Only settings that share it are ranked together.

        Estimates compare only if they are from the same log, so those have that in its place.
        """
        return log_of(self.runs[0]) if self.is_estimated else self.judged_on.id

    @property
    def is_estimated(self) -> bool:
        """Whether the runs' returns are estimates from a log."""
        return self.runs[0].config.ends_with_estimate

    @cached_property
    def returns(self) -> list[np.ndarray]:
        """The episode returns of the final evaluation or the estimate, for each run with one."""
        return list(self.by_seed(ESTIMATED_RETURN if self.is_estimated else "return").values())

    def interval(self, metric: str) -> tuple[float, float]:
        """A 95% interval for the mean of `metric`, over the seeds and their episodes."""
        low, high = bootstrap_interval(list(self.by_seed(metric).values()))
        if metric != ESTIMATED_RETURN:
            return low, high
        # All seeds share one log, so more of them do not narrow what that leaves open.
        own_low, own_high = np.mean(
            [each.return_interval for each in self._estimates().values()], 0
        )
        return min(low, own_low), max(high, own_high)

    def _estimates(self) -> dict[History, Any]:
        """The estimates that can be trusted, by their runs."""
        return {run: run.estimate for run in self.runs if run.estimate and not run.estimate.doubt}

    def by_seed(self, metric: str) -> dict[int, np.ndarray]:
        """The finite values of `metric` in each run's final evaluation, by the run's seed."""
        if metric not in self._scores:
            is_estimate = metric == ESTIMATED_RETURN
            self._scores[metric] = (
                self._read_estimates() if is_estimate else self._read_scores(metric)
            )
        return self._scores[metric]

    def _read_estimates(self) -> dict[int, np.ndarray]:
        """Each start's estimated return. A policy that leaves the log must not win by that."""
        returns_by_seed = {}
        for run, estimate in self._estimates().items():
            if run.storage.damage(estimate.results):  # The journal still has the mean.
                returns = np.array([estimate.mean_return])
            else:
                returns = read_returns(run.storage.fetch(estimate.results)).mean(0)
            returns_by_seed[run.config.seed] = returns
        return returns_by_seed

    def _read_scores(self, metric: str) -> dict[int, np.ndarray]:
        scores_by_seed = {}
        for run in self.runs:
            evaluation = run.final_evaluation
            if not evaluation:
                continue
            if not run.storage.damage(evaluation.results):
                scores = read_scores(run.storage.fetch(evaluation.results), metric)
            elif metric == "return":  # The file is lost, but the journal has the mean.
                scores = np.array([evaluation.mean_return])
            else:
                continue
            is_finite = np.isfinite(scores)
            if is_finite.any():
                scores_by_seed[run.config.seed] = scores[is_finite]
        return scores_by_seed

    @property
    def score(self) -> float | None:
        """The mean over seeds of the final mean return, or None if no run has one."""
        if not self.returns:
            return None
        return float(np.mean([returns.mean() for returns in self.returns]))

    def info_mean(self, name: str) -> float | None:
        """The mean over seeds of the metric `info.NAME` in the final evaluations."""
        values = []
        for run in self.runs:
            evaluation = run.final_evaluation
            if evaluation and name in evaluation.info:
                values.append(evaluation.info[name])
        return float(np.mean(values)) if values else None

    def curve(self, metric: str, against: str = "env_steps") -> Curve | None:
        """`metric` as a function of `against`, where at least half of the seeds have values."""
        lines = []  # For each run, [2, points]: its x and its y.
        for run in self.runs:
            points = run.points(metric, against)
            if points:
                lines.append(np.array(points, float).T)
        if not lines:
            return None

        x = np.unique(np.concatenate([line[0] for line in lines]))
        evenly_spaced = np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int)
        x = x[np.unique(evenly_spaced)]
        y = np.array([np.interp(x, line[0], line[1], left=np.nan, right=np.nan) for line in lines])
        has_enough_seeds = 2 * np.isfinite(y).sum(0) >= len(lines)
        if has_enough_seeds.any():
            x = x[has_enough_seeds]
            y = y[:, has_enough_seeds]
        return Curve(x, np.nanmean(y, 0), np.nanmin(y, 0), np.nanmax(y, 0))

    def seconds(self, metric: str) -> float:
        """The total of the timing `metric` over a run's iterations, averaged over the runs."""
        total = sum(line.get(metric) or 0 for run in self.runs for line in run.metrics())
        return total / len(self.runs)


def log_of(run: History) -> str:
    """A name for the log that `run` is estimated from. It changes with what a return means."""
    offline = run.config.offline
    assert offline
    names = ", ".join(PurePosixPath(name).name for name in offline.names[:3])
    columns = offline.columns.model_dump(mode="json", exclude={"obs", "next_obs", "action"})
    version = fingerprint(run.data.digests["offline.data"], columns, offline.holdout)
    return f"{names} (version {version[:8]})"


def _how_far(run: History) -> tuple[bool, int]:
    """A sort key: a run with a final evaluation is ahead, and next a run with more iterations."""
    return bool(run.final_evaluation or run.estimate), len(run.iterations)


def ranked(settings: Sequence[Setting]) -> list[Setting]:
    """The settings that have a score, the highest first."""
    scored = [setting for setting in settings if setting.returns]
    return sorted(scored, key=lambda setting: -(setting.score or 0))


class Rank(NamedTuple):
    """A place in a ranking, from 1. Those that tie share the best of their places."""

    place: int
    is_tie: bool

    def __str__(self) -> str:
        return f"{self.place} (tie)" if self.is_tie else str(self.place)


def ranks_of(scores: Sequence[float]) -> list[Rank]:
    """The rank of each score, where higher is better. Scores that differ by rounding alone tie."""
    rounded = [float(f"{score:.12g}") for score in scores]
    counts = Counter(rounded)
    places: dict[float, int] = {}
    for place, score in enumerate(sorted(rounded, reverse=True), 1):
        places.setdefault(score, place)
    return [Rank(places[score], counts[score] > 1) for score in rounded]


def by_task(settings: Sequence[Setting]) -> dict[str, list[Setting]]:
    """The settings, grouped by the environment in which they are evaluated."""
    groups: dict[str, list[Setting]] = {}
    for setting in settings:
        groups.setdefault(setting.task, []).append(setting)
    return groups


def winners(settings: Sequence[Setting]) -> list[dict[str, Any]]:
    """Describe the best setting of each environment that has several, in JSON values."""
    descriptions = []
    for task_settings in by_task(settings).values():
        winner = _winner(task_settings)
        if winner:
            descriptions.append(winner)
    return descriptions


def _ranking_metric(settings: Sequence[Setting]) -> tuple[str, int]:
    """The metric to rank by, and the sign that makes higher better.

    It is `evaluation.best_by` if all settings agree on that, and otherwise the return or its
    estimate.
    """
    if settings[0].is_estimated:
        return ESTIMATED_RETURN, 1
    choices = set()
    for setting in settings:
        evaluation = setting.runs[0].config.evaluation
        choices.add((evaluation.best_by, -1 if evaluation.lower_is_better else 1))
    return choices.pop() if len(choices) == 1 else ("return", 1)


@dataclass(frozen=True)
class Standing:
    """How one setting did among those that are evaluated in the same environment."""

    setting: Setting
    rank: Rank
    metric: str
    mean: float
    """The mean of `metric` over the seeds."""
    by_seed: dict[int, np.ndarray]
    """The values of `metric` in each seed's final evaluation."""

    def interval(self) -> tuple[float, float]:
        """A 95% interval for the mean."""
        return self.setting.interval(self.metric)

    def seed_means(self, sign: int) -> dict[int, float]:
        """Each seed's mean, times `sign`."""
        return {seed: sign * float(scores.mean()) for seed, scores in self.by_seed.items()}


def standings(settings: Sequence[Setting]) -> list[Standing]:
    """Rank those of one environment's `settings` that have a score, the best first."""
    metric, sign = _ranking_metric(settings)
    episodes = {}
    means = {}
    for setting in settings:
        by_seed = setting.by_seed(metric)
        if by_seed:
            episodes[setting] = by_seed
            means[setting] = fmean(scores.mean() for scores in by_seed.values())
    ranks = ranks_of([sign * mean for mean in means.values()])
    unsorted = [
        Standing(setting, rank, metric, means[setting], episodes[setting])
        for setting, rank in zip(means, ranks, strict=True)
    ]
    return sorted(unsorted, key=lambda standing: standing.rank.place)


def _winner(settings: Sequence[Setting]) -> dict[str, Any] | None:
    """Describe the best of `settings`. None if fewer than two have a score."""
    best_first = standings(settings)
    if len(best_first) < 2:
        return None
    best, *others = best_first
    _, sign = _ranking_metric(settings)
    best_means = best.seed_means(sign)
    close_rivals = [other for other in others if not leads(best_means, other.seed_means(sign))]
    env_rules = {
        standing.setting.judged_on.model_dump_json(include=_ENV_RULES) for standing in best_first
    }
    return {
        "env": best.setting.task,
        "label": best.setting.name,
        "figure": best.metric,
        "mean": best.mean,
        "interval": list(best.interval()),
        "seeds": len(best.by_seed),
        "tied_with": [other.setting.name for other in others if other.rank == best.rank],
        "within_noise_of": [other.setting.name for other in close_rivals],
        "judged_alike": len(env_rules) == 1,
    }


def leads(scores: Mapping[int, float], rival_scores: Mapping[int, float]) -> bool:
    """Whether `scores` beat `rival_scores` beyond noise. Both hold a mean score for each seed.

    They do if Student's 95% interval of the differences, seed by seed, lies above zero.
    """
    shared_seeds = scores.keys() & rival_scores
    differences = np.array([scores[seed] - rival_scores[seed] for seed in shared_seeds])
    interval = mean_interval(differences)
    return interval is not None and interval[0] > 0


def bootstrap_interval(returns: Sequence[np.ndarray]) -> tuple[float, float]:
    """A 95% interval for the mean return. `returns` has an array of episodes for each seed.

    The bootstrap draws seeds, and then each drawn seed's episodes, with replacement.
    """
    rng = np.random.default_rng(0)
    resampled_means = []  # [seeds, resamples]
    for seed_returns in returns:
        mean = seed_returns.mean()
        size = min(len(seed_returns), _MOST_EPISODES)
        drawn_means = rng.choice(seed_returns, (_RESAMPLES, size)).mean(1)
        # Means of fewer draws than there are episodes vary too much, so they are scaled down.
        scale = np.sqrt(size / len(seed_returns))
        resampled_means.append(mean + (drawn_means - mean) * scale)

    shape = (_RESAMPLES, len(returns))
    drawn_seeds = rng.integers(len(returns), size=shape)
    drawn_resamples = rng.integers(_RESAMPLES, size=shape)
    samples = np.array(resampled_means)[drawn_seeds, drawn_resamples]
    low, high = np.quantile(samples.mean(1), [0.025, 0.975])
    return float(low), float(high)


def find_runs(folders: Sequence[Place]) -> list[History]:
    """Read the runs in `folders`, each once. A sweep's or a job's folder stands for its runs."""
    runs: dict[Place, History] = {}
    for folder in folders:
        for run in _runs_inside(folder) or [History.of(folder)]:
            runs.setdefault(run.storage.root.resolve(), run)
    if not any(run.metrics() for run in runs.values()):
        raise InputError("none of these runs has finished an iteration; train first")
    return list(runs.values())


def _runs_inside(folder: Place) -> list[History]:
    """The runs that have begun in `folder`, the oldest first. A run directory holds none."""
    journals: list[Place] = list(folder.glob(f"{CANDIDATES}/*/{JOURNAL}"))
    if not journals:
        journals = list(folder.glob(f"*/{JOURNAL}"))
    if (folder / JOURNAL).exists():
        return []
    runs = [History(storage_at(journal.parent)) for journal in journals]
    begun = [run for run in runs if run.settings]
    return sorted(begun, key=lambda run: run.settings["time"])


def gather(runs: Sequence[History]) -> tuple[list[Setting], list[str]]:
    """Group `runs` into settings. Also returns the dotted keys in which the settings differ."""
    run_values = [values_of(run) for run in runs]
    _add_fingerprints_if_needed(runs, run_values)
    settings_by_values: dict[str, Setting] = {}
    for run, values in zip(runs, run_values, strict=True):
        setting = settings_by_values.setdefault(json.dumps(values), Setting(values))
        setting.add(run)

    settings = list(settings_by_values.values())
    rows = [setting.values for setting in settings]
    names = labels_of(rows, [setting.runs[0].config.name for setting in settings])
    for number, (setting, name) in enumerate(zip(settings, names, strict=True), 1):
        setting.name = name
        setting.label = f"{number}. {name}" if len(settings) > 1 else name
    return settings, differing_keys(rows)


def _add_fingerprints_if_needed(runs: Sequence[History], run_values: list[dict[str, str]]) -> None:
    """Add a digest of code and files to each run's values, if two runs differ in nothing else."""
    fingerprints = [stored_fingerprint(run)[:8] for run in runs]
    fingerprints_by_values: dict[str, set[str]] = defaultdict(set)
    for digest, values in zip(fingerprints, run_values, strict=True):
        fingerprints_by_values[json.dumps(values)].add(digest)
    if any(len(versions) > 1 for versions in fingerprints_by_values.values()):
        for digest, values in zip(fingerprints, run_values, strict=True):
            values["code_and_files"] = digest


def values_of(run: History) -> dict[str, str]:
    """What a run was trained with, as text by dotted key, with any credential masked."""
    config = without_credentials(run.config.model_dump(mode="json", exclude=_IGNORED_KEYS))
    data = {key: digest[:8] for key, digest in run.data.digests.items()}
    # Settings that were changed while the run went on. Merely training for longer does not count.
    steered = [
        {"until": steer.iteration - 1, **steer.before}
        for steer in run.inputs.steering
        if steer.before.keys() - {"iterations"}
    ]
    provenance = {"data": data or None, "from": run.inputs.origin, "steered": steered or None}
    return dict(_flatten(comparable(config) | provenance))


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
