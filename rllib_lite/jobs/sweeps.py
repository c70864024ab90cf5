"""A sweep's members, every combination of a grid's values with every seed, and its folder."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rllib_lite.config import Config, load_config
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.pipeline.checks.admission import warn_of_changed_code
from rllib_lite.pipeline.checks.trial import try_out
from rllib_lite.pipeline.identity import code_in, data_digests, request_digest, runs_folder
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import HISTORY, JOURNAL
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

    def result(self) -> dict[str, Any]:
        facts = {"label": self.label, "seed": self.config.seed, "run_dir": str(self.run_dir)}
        try:
            summary = History.of(self.run_dir).summary()
        except InputError:
            return facts | {"status": "waiting", "reason": None, "eval_return": None}
        return {**summary, **facts}

    @property
    def is_done(self) -> bool:
        result = self.result()
        long_enough = result.get("iteration", 0) >= self.config.iterations or result["reason"]
        return result["status"] == "stopped" or bool(result["status"] == "finished" and long_enough)

    def warn_if_from_older_code(self) -> None:
        code = code_in(self.config, EnvFactory.of_run(self.config))
        warn_of_changed_code(History.of(self.run_dir), code, trains_on=False)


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


def members_of(config: Config, grid: Grid, seeds: Sequence[int], folder: Place) -> list[Member]:
    """A member's folder goes by its settings and data, so a grid may grow between two sweeps."""
    for key, values in {**grid, "seeds": seeds}.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"{key} is {values!r}; give a list of one value or more")
        if key == "seed":
            raise InputError("seed is in the grid; give the seeds on their own")
        if key.partition(".")[0] == "cluster":
            raise InputError(f"{key} is in the grid, but all members share one cluster")
    if (count := math.prod(map(len, (*grid.values(), seeds)))) > _MOST_MEMBERS:
        raise InputError(f"the sweep has {count:,} members; give at most {_MOST_MEMBERS:,}")
    members: dict[str, Member] = {}
    digests: dict[object, dict[str, str]] = {}
    known: set[str] = set()
    # By their digests alone, since the words before those change with the grid's keys.
    begun = {own.name.rpartition("seed-")[2]: own for own in folder.glob("*seed-*")}
    # Seed by seed, so that a sweep which is cut short has tried every combination.
    for seed, *values in itertools.product(seeds, *grid.values()):
        point = [
            f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
            for key, value in zip(grid, values, strict=True)
        ]
        own = load_config(config, *point, f"seed={seed}")
        if own.env.id not in known:
            known.add(EnvFactory.find(own.env).config.id)
        if (data := (own.env.problems, own.evaluation.problems, own.offline)) not in digests:
            digests[data] = data_digests(own)
        identity = request_digest(own, digests[data], own.iterations)
        words = re.sub(r"[^\w.]+", "-", " ".join(map(str, values))).strip("-.")[:40]
        name = f"{words}-seed-{seed}-{identity[:8]}".lstrip("-")
        run_dir = begun.get(f"{seed}-{identity[:8]}", folder / name).absolute()
        members.setdefault(identity, Member(" ".join(point) or own.name, own, run_dir))
    return list(members.values())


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


def own_report(folder: Place, members: Sequence[Member]) -> Place:
    """The first report in a shared folder that is missing, or shows none but these members."""
    ours = {member.run_dir.name for member in members}
    for number in itertools.count(1):
        path = folder / ("report.html" if number == 1 else f"report-{number}.html")
        if not path.exists() or ours >= set(
            _SHOWN.findall(path.read_bytes().decode(errors="replace"))
        ):
            break
    return path


def sweep_storage(folder: Place) -> Storage:
    if (folder / JOURNAL).exists() or (folder / HISTORY).exists():
        raise InputError(f"{folder} holds a run or a job; give the sweep a folder of its own")
    return storage_at(folder)
