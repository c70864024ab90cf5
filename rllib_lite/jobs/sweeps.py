"""Planning a sweep, which trains every combination of a grid's values with every seed.

Each combination with one seed is a `Point`. A `Member` is a point with the run directory that it
trains in: an existing run in the sweep's folder if one matches, so that a sweep can be continued.
"""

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
from rllib_lite.pipeline.folders import folders_matching, run_to_continue, unused_folder
from rllib_lite.pipeline.identity import member_digest, request_digest
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import Entry, History, read_entries
from rllib_lite.storage.layout import HISTORY, JOURNAL, REPORT, SEARCH
from rllib_lite.storage.ownership import check_lock_file
from rllib_lite.storage.places import Place, runs_folder
from rllib_lite.workers.placement import COLLECTORS

Grid = Mapping[str, Sequence[Any]]
_MOST_MEMBERS = 10_000
_MEMBER_IN_REPORT = re.compile(r"/([^/<]*seed-\d+-[0-9a-f]{8})</td>")
"""A member's folder in a report's table of runs."""


@dataclass(frozen=True)
class Member:
    """One run of a sweep or a search, which may or may not have begun."""

    label: str
    config: Config
    run_dir: Place
    must_be_opened: bool = False
    """Whether only opening its run can tell if the files that it names have changed."""

    def result(self) -> dict[str, Any]:
        """The summary of the member's run, with its label and seed. It may be "waiting"."""
        identity = {"label": self.label, "seed": self.config.seed, "run_dir": str(self.run_dir)}
        try:
            summary = History.of(self.run_dir).summary()
        except InputError:
            return identity | {"status": "waiting", "reason": None, "eval_return": None}
        return {**summary, **identity}

    @property
    def sized_config(self) -> Config:
        """The config to reserve CPUs by. A run that has begun may keep its number of collectors."""
        progress = History(storage_at(self.run_dir)).progress()
        if self.config.rollout.workers != "auto" or not progress:
            return self.config
        workers = {"workers": progress.resolved.get(COLLECTORS, 1)}
        rollout = self.config.rollout.model_copy(update=workers)
        return self.config.model_copy(update={"rollout": rollout})

    @property
    def is_done(self) -> bool:
        """Whether the member's run is known to have nothing left to do."""
        if self.must_be_opened:
            return False
        result = self.result()
        if result["status"] == "stopped":
            return True
        if result["status"] != "finished":
            return False
        ended_early = bool(result["reason"])
        return result["iteration"] >= self.config.iterations or ended_early


def overrides_of(values: Mapping[str, Any]) -> list[str]:
    """The overrides KEY=VALUE that give each dotted key in `values` its value."""
    texts = {key: json.dumps(each, ensure_ascii=False, default=str) for key, each in values.items()}
    return [f"{key}={text}" for key, text in texts.items()]


def label_of(values: Mapping[str, Any]) -> str:
    """`values` on one line, such as "algorithm.epochs=4 model.hidden=[64]"."""
    return " ".join(overrides_of(values))


def parse_grid(lines: Sequence[str]) -> dict[str, list[Any]]:
    """Read a grid from lines such as `algorithm.epochs=[4, 10]`."""
    grid: dict[str, list[Any]] = {}
    for line in lines:
        key, _, text = line.partition("=")
        key = key.strip()
        values = parse_yaml(text.strip(), f"the values of {key}")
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
    folder_prefix: str
    """The settings, as the start of a folder's name."""
    config: Config
    data: dict[str, str]
    """The digests of its data sets."""


def _check_grid(grid: Grid, seeds: Sequence[int]) -> None:
    for key, values in {**grid, "seeds": seeds}.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"{key} is {values!r}; give a list of one value or more")
        if key == "seed":
            raise InputError("seed is in the grid; give the seeds on their own")
        if key.partition(".")[0] == "cluster":
            raise InputError(f"{key} is in the grid, but all members share one cluster")
    count = len(seeds) * math.prod(len(values) for values in grid.values())
    if count > _MOST_MEMBERS:
        raise InputError(f"the sweep has {count:,} members; give at most {_MOST_MEMBERS:,}")


def points_of(config: Config, grid: Grid, seeds: Sequence[int]) -> dict[str, Point]:
    """The grid's distinct points, by a digest of their settings and data. Refuses a bad grid."""
    _check_grid(grid, seeds)
    points: dict[str, Point] = {}
    digests_by_sources: dict[object, dict[str, str]] = {}
    checked_envs: set[str] = set()
    # Seed by seed, so that a sweep which is cut short has tried every combination.
    for seed, *values in itertools.product(seeds, *grid.values()):
        overrides = overrides_of(dict(zip(grid, values, strict=True)))
        point_config = load_config(config, *overrides, f"seed={seed}")
        if point_config.env.id not in checked_envs:
            factory = EnvFactory.find(point_config.env)  # Raises for an unknown environment.
            checked_envs.add(factory.config.id)

        sources = (
            point_config.env.problems,
            point_config.evaluation.problems,
            point_config.offline,
        )
        if sources not in digests_by_sources:
            digests_by_sources[sources] = data_digests(point_config)
        digests = digests_by_sources[sources]

        identity = request_digest(point_config, digests, point_config.iterations)
        label = " ".join(overrides) or point_config.name
        points.setdefault(
            identity, Point(label, _folder_prefix(grid, values), point_config, digests)
        )
    return points


def _folder_prefix(grid: Grid, values: Sequence[object]) -> str:
    """A point's settings as a short text that is safe in a folder's name, such as "epochs-4"."""
    parts = [f"{key.rpartition('.')[2]} {value}" for key, value in zip(grid, values, strict=True)]
    return re.sub(r"[^\w.]+", "-", " ".join(parts))[:56].strip("-.")


def members_of(config: Config, grid: Grid, seeds: Sequence[int], folder: Place) -> list[Member]:
    """The members of the sweep in `folder`, each with the run that it continues or a new one.

    A member keeps its run while its settings, data and code stay the same, so a grid may grow.
    """
    folder = folder.absolute()
    points = points_of(config, grid, seeds)
    begun = _BegunRuns(folder, config)
    dependencies: dict[str, Dependencies] = {}  # By label, so the seeds of a setting share them.
    members = []
    for identity, point in points.items():
        run = None
        run_dirs = begun.matching(point)
        if run_dirs:
            if point.label not in dependencies:
                dependencies[point.label] = Dependencies.of(point.config)
            runs = [History(storage_at(run_dir)) for run_dir in run_dirs]
            run = run_to_continue(runs, dependencies[point.label])
        if run:
            must_be_opened = _must_be_opened(run, dependencies[point.label])
            members.append(Member(point.label, point.config, run.storage.root, must_be_opened))
        else:
            prefix = f"{point.folder_prefix}-seed-{point.config.seed}".lstrip("-")
            run_dir = unused_folder(folder, prefix, identity)
            members.append(Member(point.label, point.config, run_dir))
    return members


def _must_be_opened(run: History, dependencies: Dependencies) -> bool:
    """Whether `run` depends on files of the user's that finding it has not checked."""
    has_unrecorded_files = any(dependencies.files.values()) and not run.inputs.named_files
    has_evaluation_files = bool(run.inputs.judged_with)
    return has_unrecorded_files or has_evaluation_files


class _BegunRun(NamedTuple):
    run_dir: Place
    settings: dict[str, Any]
    first_entry: Entry
    """The entry of its journal that records how it began."""


class _BegunRuns:
    """The runs in a sweep's folder, to be found by the settings and data that they began with."""

    def __init__(self, folder: Place, config: Config) -> None:
        sweep_settings = config.model_dump(mode="json")
        self._runs: list[_BegunRun] = []
        for run_dir in folders_matching(folder, "*seed-*"):
            first_entry = next(read_entries(storage_at(run_dir), "run"), {})
            with contextlib.suppress(InputError, LookupError):  # It is no run of ours.
                stored = stored_config(first_entry["config"]).model_dump(mode="json")
                settings = with_placeholders_of(stored, sweep_settings)
                self._runs.append(_BegunRun(run_dir, settings, first_entry))
        self._indexes: dict[tuple[str, ...], dict[str, list[_BegunRun]]] = {}

    def matching(self, point: Point) -> list[Place]:
        """The folders of the runs that `point` would continue."""
        unset = tuple(point.config.unset())
        settings = point.config.model_dump(mode="json")
        digest = member_digest(settings, point.data, unset)
        run_dirs = []
        for run in self._index(unset).get(digest, []):
            # Where the point leaves unset what the run had set, its default must be that value.
            keys = set(unset) - set(run.first_entry["unset"])
            if all(value_at(run.settings, key) == value_at(settings, key) for key in keys):
                run_dirs.append(run.run_dir)
        return run_dirs

    def _index(self, unset: tuple[str, ...]) -> dict[str, list[_BegunRun]]:
        """The runs, by a digest of their data and of all their settings but the `unset`."""
        if unset not in self._indexes:
            index = defaultdict(list)
            for run in self._runs:
                digest = member_digest(run.settings, run.first_entry["data"]["digests"], unset)
                index[digest].append(run)
            self._indexes[unset] = index
        return self._indexes[unset]


@redacting_errors()
def check_any_can_train(configs: Sequence[Config]) -> None:
    """Raise the InputError of the first of `configs` if every one of them would be refused.

    A fault that no value of a grid or a range cures is so reported once, and not for each run.
    """
    refusals = []
    for config in configs:
        try:
            try_out(config)
        except InputError as error:
            refusals.append(error)
        else:
            return
    if refusals:
        raise refusals[0]


def default_sweep_dir(config: Config) -> Place:
    """The folder of a sweep for which the user names none."""
    return runs_folder() / f"{config.name}-sweep"


def report_path(folder: Place, members: Sequence[Member], *, is_shared: bool) -> Place:
    """The first of report.html, report-2.html and so on that this sweep may write.

    The sweep may replace a report of ours. If the folder `is_shared` between several sweeps, that
    report must show none but these members.
    """
    names = {member.run_dir.name for member in members}
    for number in itertools.count(1):
        path = folder / (REPORT if number == 1 else f"report-{number}.html")
        if not path.exists():
            break
        if is_our_output(path):
            shown = _MEMBER_IN_REPORT.findall(path.read_bytes().decode(errors="replace"))
            if not is_shared or names.issuperset(shown):
                break
    return path


def sweep_storage(folder: Place) -> Storage:
    """Open a sweep's folder. Refuses one that holds a single run, a retraining job or a search."""
    if any((folder / name).exists() for name in (JOURNAL, HISTORY, SEARCH)):
        raise InputError(
            f"{folder} holds a run, a job or a search; give the sweep a folder of its own"
        )
    storage = storage_at(folder)
    check_lock_file(storage)
    return storage
