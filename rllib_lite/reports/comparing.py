"""Runs gathered into settings, each with its seeds, and the figures that compare them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rllib_lite.errors import InputError
from rllib_lite.jobs.champions import CANDIDATES
from rllib_lite.jobs.comparison import read_returns
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import JOURNAL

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
        self.values, self.label = values, ""
        self.runs: list[History] = []

    @property
    def task(self) -> str:
        """Returns are ranked only among settings with the same."""
        return json.loads(self.values["env.id"])

    @cached_property
    def returns(self) -> list[np.ndarray]:
        """The returns of the final evaluation's episodes, for each run that has one."""
        found = []
        for run in self.runs:
            if evaluation := run.final_evaluation:
                own = np.array([evaluation.mean_return])
                if not run.storage.damage(evaluation.results):
                    own = read_returns(run.storage.root / evaluation.results.path)
                found.append(own[np.isfinite(own)])
        return found

    @property
    def score(self) -> float | None:
        return float(np.mean([own.mean() for own in self.returns])) if self.returns else None

    def curve(self, metric: str, against: str = "env_steps") -> Curve | None:
        """The mean and the range of the seeds, as far as half of them have come."""
        lines = []
        for run in self.runs:
            points = [(line[against], line.get(metric)) for line in run.metrics()]
            if known := [point for point in points if point[1] is not None]:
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


def find_runs(folders: Sequence[Path]) -> list[History]:
    """A folder of runs, such as a sweep's or a retraining job's, stands for those inside it."""
    found: dict[Path, History] = {}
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
    settings: dict[str, Setting] = {}
    for run in runs:
        config = run.config.model_dump(mode="json", exclude=_NO_DIFFERENCE)
        data = {key: digest[:8] for key, digest in run.data.digests.items()}
        more = {"data": data or None, "from": run.inputs.origin}
        values = dict(_flat(config | more))
        settings.setdefault(json.dumps(values), Setting(values)).runs.append(run)
    every = list(settings.values())
    keys = {key: None for setting in every for key in setting.values}
    differing = [key for key in keys if len({one.values.get(key, "null") for one in every}) > 1]
    for number, setting in enumerate(every, 1):
        told = " ".join(f"{key}={setting.values.get(key, 'null')}" for key in differing)
        setting.label = told if 0 < len(told) <= 70 else setting.runs[0].config.name
        setting.label = f"{number}. {setting.label}" if len(every) > 1 else setting.label
    return every, differing


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
