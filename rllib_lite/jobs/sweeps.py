"""A sweep's members, every combination of a grid's values with every seed, and its folder."""

import contextlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rllib_lite.arguments.placeholders import with_placeholders_of
from rllib_lite.config import Config, load_config
from rllib_lite.config.defaults import value_at
from rllib_lite.config.loading import stored_config
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError, redacting_errors
from rllib_lite.jobs.outputs import is_our_output
from rllib_lite.pipeline.checks.trial import try_out
from rllib_lite.pipeline.datasets import data_digests
from rllib_lite.pipeline.dependencies import Dependencies
from rllib_lite.pipeline.folders import (
    folders_matching,
    run_to_continue,
    runs_folder,
    unused_folder,
)
from rllib_lite.pipeline.identity import member_digest, request_digest
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import Entry, History, read_entries
from rllib_lite.storage.layout import HISTORY, JOURNAL
from rllib_lite.storage.ownership import check_lock_file
from rllib_lite.storage.places import Place

Grid = Mapping[str, Sequence[Any]]
_MOST_MEMBERS = 10_000
_SHOWN = re.compile(r"/([^/<]*seed-\d+-[0-9a-f]{8})</td>")
"""A member's folder in a report's table of runs."""


@dataclass(frozen=True)
class Member:
    label: str
    config: Config
    run_dir: Place
    must_be_opened: bool = False
    """Whether only opening its run can tell if the files that it names have changed."""

    def result(self) -> dict[str, Any]:
        facts = {"label": self.label, "seed": self.config.seed, "run_dir": str(self.run_dir)}
        try:
            summary = History.of(self.run_dir).summary()
        except InputError:
            return facts | {"status": "waiting", "reason": None, "eval_return": None}
        return {**summary, **facts}

    @property
    def is_done(self) -> bool:
        if self.must_be_opened:
            return False
        result = self.result()
        long_enough = result.get("iteration", 0) >= self.config.iterations or result["reason"]
        return result["status"] == "stopped" or bool(result["status"] == "finished" and long_enough)


def parse_grid(lines: Sequence[str]) -> dict[str, list[Any]]:
    """From lines such as `algorithm.epochs=[4, 10]`."""
    grid: dict[str, list[Any]] = {}
    for line in lines:
        key, _, text = (part.strip() for part in line.partition("="))
        values = parse_yaml(text, f"the values of {key}")
        if not isinstance(values, list) or key in grid:
            raise InputError(
                f"{line!r} is not a line of a grid; give each key once, with a list, such as "
                "algorithm.epochs=[4, 10]"
            )
        grid[key] = values
    return grid


class Point(NamedTuple):
    """One combination of a grid's values with one seed."""

    label: str
    words: str
    """The values, as the start of a folder's name."""
    config: Config
    data: dict[str, str]
    """The digests of its data sets."""


def points_of(config: Config, grid: Grid, seeds: Sequence[int]) -> dict[str, Point]:
    """The grid's distinct points, by a digest of their settings and data. Refuses a bad grid."""
    for key, values in {**grid, "seeds": seeds}.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"{key} is {values!r}; give a list of one value or more")
        if key == "seed":
            raise InputError("seed is in the grid; give the seeds on their own")
        if key.partition(".")[0] == "cluster":
            raise InputError(f"{key} is in the grid, but all members share one cluster")
    if (count := math.prod(map(len, (*grid.values(), seeds)))) > _MOST_MEMBERS:
        raise InputError(f"the sweep has {count:,} members; give at most {_MOST_MEMBERS:,}")
    points: dict[str, Point] = {}
    digests: dict[object, dict[str, str]] = {}
    checked_envs: set[str] = set()
    # Seed by seed, so that a sweep which is cut short has tried every combination.
    for seed, *values in itertools.product(seeds, *grid.values()):
        overrides = [
            f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
            for key, value in zip(grid, values, strict=True)
        ]
        point = load_config(config, *overrides, f"seed={seed}")
        if point.env.id not in checked_envs:
            checked_envs.add(EnvFactory.find(point.env).config.id)
        data = (point.env.problems, point.evaluation.problems, point.offline)
        if data not in digests:
            digests[data] = data_digests(point)
        identity = request_digest(point, digests[data], point.iterations)
        words = re.sub(r"[^\w.]+", "-", " ".join(map(str, values))).strip("-.")[:40]
        points.setdefault(
            identity, Point(" ".join(overrides) or point.name, words, point, digests[data])
        )
    return points


def members_of(config: Config, grid: Grid, seeds: Sequence[int], folder: Place) -> list[Member]:
    """A member keeps its run while its settings, data and code stay, so a grid may grow."""
    folder = folder.absolute()
    points = points_of(config, grid, seeds)
    begun = _BegunRuns(folder, config)
    dependencies: dict[str, Dependencies] = {}
    members = []
    for identity, point in points.items():
        run_dirs = begun.of(point)
        if run_dirs and point.label not in dependencies:
            dependencies[point.label] = Dependencies.of(point.config)
        runs = [History(storage_at(run_dir)) for run_dir in run_dirs]
        run = run_to_continue(runs, dependencies[point.label]) if runs else None
        if run:
            names_files = any(dependencies[point.label].files.values())
            must_be_opened = names_files and not run.inputs.named_files
            must_be_opened |= bool(run.inputs.judged_with)
            members.append(Member(point.label, point.config, run.storage.root, must_be_opened))
        else:
            prefix = f"{point.words}-seed-{point.config.seed}".lstrip("-")
            members.append(
                Member(point.label, point.config, unused_folder(folder, prefix, identity))
            )
    return members


class _BegunRuns:
    """The runs in a sweep's folder, to be found by the settings and data that they began with."""

    def __init__(self, folder: Place, config: Config) -> None:
        settings = config.model_dump(mode="json")
        self._runs: list[tuple[Place, dict[str, Any], Entry]] = []
        for run_dir in folders_matching(folder, "*seed-*"):
            first = next(read_entries(storage_at(run_dir), "run"), {})
            with contextlib.suppress(InputError, LookupError):  # It is no run of ours.
                stored = stored_config(first["config"]).model_dump(mode="json")
                self._runs.append((run_dir, with_placeholders_of(stored, settings), first))
        self._indexes: dict[tuple[str, ...], dict[str, list[int]]] = {}

    def of(self, point: Point) -> list[Place]:
        """The folders of the runs that `point` would continue."""
        unset = tuple(point.config.unset())
        settings = point.config.model_dump(mode="json")
        positions = self._index(unset).get(member_digest(settings, point.data, unset), [])
        run_dirs = []
        for run_dir, stored, first in (self._runs[position] for position in positions):
            # What the run's user had set must be what the point has by default.
            keys = set(unset) - set(first["unset"])
            if all(value_at(stored, key) == value_at(settings, key) for key in keys):
                run_dirs.append(run_dir)
        return run_dirs

    def _index(self, unset: tuple[str, ...]) -> dict[str, list[int]]:
        """The positions of the runs, by a digest of all their settings but the `unset`."""
        if unset not in self._indexes:
            index = self._indexes[unset] = defaultdict(list)
            for position, (_, stored, first) in enumerate(self._runs):
                index[member_digest(stored, first["data"]["digests"], unset)].append(position)
        return self._indexes[unset]


@redacting_errors()
def refuse_if_all_would_be(members: Sequence[Member]) -> None:
    """A fault that no value of the grid cures is told once, and not for each member."""
    refusals = []
    for member in (own for own in members if own.config.seed == members[0].config.seed):
        try:
            try_out(member.config)
        except InputError as error:
            refusals.append(error)
        else:
            return
    raise refusals[0]


def default_sweep_dir(config: Config) -> Place:
    return runs_folder() / f"{config.name}-sweep"


def report_path(folder: Place, members: Sequence[Member], *, is_shared: bool) -> Place:
    """The first of report.html, report-2.html and so on that this sweep may write.

    It may replace a report of ours. In a folder that several sweeps share, that report must show
    none but these members.
    """
    names = {member.run_dir.name for member in members}
    for number in itertools.count(1):
        path = folder / ("report.html" if number == 1 else f"report-{number}.html")
        if not path.exists():
            break
        if is_our_output(path):
            shown = _SHOWN.findall(path.read_bytes().decode(errors="replace"))
            if not is_shared or names.issuperset(shown):
                break
    return path


def sweep_storage(folder: Place) -> Storage:
    if (folder / JOURNAL).exists() or (folder / HISTORY).exists():
        raise InputError(f"{folder} holds a run or a job; give the sweep a folder of its own")
    storage = storage_at(folder)
    check_lock_file(storage)
    return storage
