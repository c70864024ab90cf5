"""Runs gathered into settings, each with its seeds, and the figures that compare them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from rllib_lite.arguments.credentials import without_credentials
from rllib_lite.arguments.placeholders import comparable
from rllib_lite.base.intervals import mean_interval
from rllib_lite.config.sections.environment import EnvConfig
from rllib_lite.errors import InputError
from rllib_lite.pipeline.dependencies import stored_fingerprint
from rllib_lite.pipeline.verdict.pairing import read_scores
from rllib_lite.reports.labels import differing_keys, labels_of
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CANDIDATES, JOURNAL
from rllib_lite.storage.places import Place

_RESAMPLES, _MOST_EPISODES, _MOST_POINTS = 2000, 1000, 400
_NO_DIFFERENCE = {"name", "seed", "version", "cluster", "faults", "loggers"}


@dataclass(frozen=True)
class Curve:
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Setting:
    """Runs that differ in nothing but their seed."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values, self.name, self.label = values, "", ""
        self.runs: list[History] = []
        """One for each seed."""
        self.repeats: list[History] = []
        """Of a seed that is there already. They are no more evidence, and do not count."""

    def add(self, run: History) -> None:
        """Of two runs with one seed, the one that has come further counts."""
        for at, other in enumerate(self.runs):
            if other.config.seed == run.config.seed:
                self.runs[at], repeat = sorted((other, run), key=_how_far, reverse=True)
                self.repeats.append(repeat)
                return
        self.runs.append(run)

    @property
    def judged_on(self) -> EnvConfig:
        config = self.runs[0].config
        return config.evaluation.env.applied_to(config.env)

    @property
    def task(self) -> str:
        """Returns are ranked only among settings with the same."""
        return self.judged_on.id

    @cached_property
    def returns(self) -> list[np.ndarray]:
        return list(self.by_seed("return").values())

    def by_seed(self, figure: str) -> dict[int, np.ndarray]:
        """A figure of the final evaluation's episodes, for each run that has it."""
        found = {}
        for run in self.runs:
            if evaluation := run.final_evaluation:
                own = np.array([evaluation.mean_return if figure == "return" else np.nan])
                if not run.storage.damage(evaluation.results):
                    own = read_scores(run.storage.fetch(evaluation.results), figure)
                if np.isfinite(own).any():
                    found[run.config.seed] = own[np.isfinite(own)]
        return found

    @property
    def score(self) -> float | None:
        return float(np.mean([own.mean() for own in self.returns])) if self.returns else None

    def figure(self, name: str) -> float | None:
        """The mean of an `info.NAME` in the final evaluations."""
        finals = [run.final_evaluation for run in self.runs]
        found = [own.info[name] for own in finals if own and name in own.info]
        return float(np.mean(found)) if found else None

    def curve(self, metric: str, against: str = "env_steps") -> Curve | None:
        """The mean and the range of the seeds, as far as half of them have come."""
        lines = []
        for run in self.runs:
            if known := run.points(metric, against):
                lines.append(np.array(known, float).T)
        if not lines:
            return None
        x = np.unique(np.concatenate([own for own, _ in lines]))
        x = x[np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).round().astype(int))]
        y = np.array([np.interp(x, line[0], line[1], np.nan, np.nan) for line in lines])
        if (enough := 2 * np.isfinite(y).sum(0) >= len(lines)).any():
            x, y = x[enough], y[:, enough]
        return Curve(x, np.nanmean(y, 0), np.nanmin(y, 0), np.nanmax(y, 0))

    def seconds(self, metric: str) -> float:
        """The sum of `metric` over a run, as the mean of the runs."""
        total = sum(line.get(metric) or 0 for run in self.runs for line in run.metrics())
        return total / len(self.runs)


def _how_far(run: History) -> tuple[bool, int]:
    return bool(run.final_evaluation), len(run.iterations)


def ranked(settings: Sequence[Setting]) -> list[Setting]:
    """Those with a score, the best first."""
    return sorted((one for one in settings if one.returns), key=lambda one: -(one.score or 0))


def winners(settings: Sequence[Setting]) -> list[dict[str, Any]]:
    """The best setting of each environment that has several."""
    tasks = dict.fromkeys(setting.task for setting in settings)
    found = (_winner([one for one in settings if one.task == task]) for task in tasks)
    return [best for best in found if best]


def _winner(settings: Sequence[Setting]) -> dict[str, Any] | None:
    """By `evaluation.best_by` if all agree on that, and else by the return."""
    asked = [setting.runs[0].config.evaluation for setting in settings]
    ways = {(own.best_by, -1 if own.lower_is_better else 1) for own in asked}
    figure, sign = ways.pop() if len(ways) == 1 else ("return", 1)
    episodes = {one: found for one in settings if (found := one.by_seed(figure))}
    gains = {
        one: {seed: sign * float(own.mean()) for seed, own in found.items()}
        for one, found in episodes.items()
    }
    if len(gains) < 2:
        return None
    best, *others = sorted(gains, key=lambda one: -fmean(gains[one].values()))
    rules = {"kwargs", "wrappers", "max_episode_steps"}
    return {
        "env": best.task,
        "label": best.name,
        "figure": figure,
        "mean": sign * fmean(gains[best].values()),
        "interval": list(bootstrap_interval(list(episodes[best].values()))),
        "seeds": len(gains[best]),
        "within_noise_of": [one.name for one in others if not leads(gains[best], gains[one])],
        "judged_alike": len({one.judged_on.model_dump_json(include=rules) for one in gains}) == 1,
    }


def leads(ours: Mapping[int, float], theirs: Mapping[int, float]) -> bool:
    """Whether Student's 95% interval of the differences, seed by seed, lies above zero."""
    interval = mean_interval(np.array([ours[seed] - theirs[seed] for seed in ours.keys() & theirs]))
    return interval is not None and interval[0] > 0


def bootstrap_interval(returns: Sequence[np.ndarray]) -> tuple[float, float]:
    """95% for the mean, drawing seeds and then each drawn seed's episodes, with replacement."""
    rng, means = np.random.default_rng(0), []
    for own in returns:
        # Fewer draws than episodes, with their spread scaled down to match, bound the cost.
        size = min(len(own), _MOST_EPISODES)
        drawn = rng.choice(own, (_RESAMPLES, size)).mean(1)
        means.append(own.mean() + (drawn - own.mean()) * np.sqrt(size / len(own)))
    shape = _RESAMPLES, len(returns)
    samples = np.array(means)[
        rng.integers(len(returns), size=shape), rng.integers(_RESAMPLES, size=shape)
    ]
    low, high = np.quantile(samples.mean(1), [0.025, 0.975])
    return float(low), float(high)


def find_runs(folders: Sequence[Place]) -> list[History]:
    """A folder of runs, such as a sweep's or a retraining job's, stands for those inside it."""
    found: dict[Place, History] = {}
    for folder in folders:
        journals = [*folder.glob(f"{CANDIDATES}/*/{JOURNAL}")] or [*folder.glob(f"*/{JOURNAL}")]
        inside = (
            []
            if (folder / JOURNAL).exists()
            else [History(storage_at(path.parent)) for path in journals]
        )
        begun = sorted(
            (run for run in inside if run.settings), key=lambda run: run.settings["time"]
        )
        for run in begun or [History.of(folder)]:
            found.setdefault(run.storage.root.resolve(), run)
    if not any(run.metrics() for run in found.values()):
        raise InputError("none of these runs has finished an iteration; train first")
    return list(found.values())


def gather(runs: Sequence[History]) -> tuple[list[Setting], list[str]]:
    """The settings, and the keys in which they differ."""
    described = [_values_of(run) for run in runs]
    fingerprints = [stored_fingerprint(run)[:8] for run in runs]
    code_and_files: dict[str, set[str]] = defaultdict(set)
    for fingerprint, values in zip(fingerprints, described, strict=True):
        code_and_files[json.dumps(values)].add(fingerprint)
    # They are named only where nothing else tells two runs apart.
    if any(len(versions) > 1 for versions in code_and_files.values()):
        for fingerprint, values in zip(fingerprints, described, strict=True):
            values["code_and_files"] = fingerprint
    settings: dict[str, Setting] = {}
    for run, values in zip(runs, described, strict=True):
        settings.setdefault(json.dumps(values), Setting(values)).add(run)
    every = list(settings.values())
    rows = [setting.values for setting in every]
    names = labels_of(rows, [setting.runs[0].config.name for setting in every])
    for number, (setting, name) in enumerate(zip(every, names, strict=True), 1):
        setting.name, setting.label = name, f"{number}. {name}" if len(every) > 1 else name
    return every, differing_keys(rows)


def _values_of(run: History) -> dict[str, str]:
    """What a run was trained with, as text by dotted key, with any credential masked."""
    config = without_credentials(run.config.model_dump(mode="json", exclude=_NO_DIFFERENCE))
    data = {key: digest[:8] for key, digest in run.data.digests.items()}
    steered = [
        {"until": steer.iteration - 1, **steer.before}
        for steer in run.inputs.steering
        if steer.before.keys() - {"iterations"}
    ]
    more = {"data": data or None, "from": run.inputs.origin, "steered": steered or None}
    return dict(_flat(comparable(config) | more))


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
