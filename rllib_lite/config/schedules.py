"""The settings of a retraining job, and the file that says when each one runs."""

import re
import zoneinfo
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from rllib_lite.arguments.placeholders import read_secret, secret_names
from rllib_lite.config.explaining import explain
from rllib_lite.config.loading import load_config
from rllib_lite.config.schema import Config
from rllib_lite.config.section import NAME_PATTERN, Section
from rllib_lite.config.yaml_text import read_yaml
from rllib_lite.errors import InputError, did_you_mean

SCHEDULES_VERSION = 1
_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800}
_LONGEST_SECONDS = 366 * 86400


class Promotion(Section):
    confidence: float = Field(0.95, ge=0.5, lt=1)
    """How sure it must be that the candidate is better."""
    skip_unchanged: bool = False
    """Do nothing if config, code and data are those of the last candidate that was judged."""
    from_champion: bool = True
    """Start from the champion's weights."""
    keep_runs: int | None = Field(None, ge=1)
    """Keep the run directories of only this many latest candidates."""


class Schedule(Promotion):
    name: str = Field(pattern=NAME_PATTERN)
    """It names the job's folder inside the runs folder."""
    config: str = Field(min_length=1)
    """Give a recipe, or a file from the folder of the schedules file."""
    overrides: tuple[str, ...] = ()
    cron: str | None = None
    timezone: str = "UTC"
    interval: timedelta | None = None

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, value: str) -> str:
        if value != "UTC" and value not in (known := zoneinfo.available_timezones()):
            raise ValueError(f"give a name such as Europe/Berlin.{did_you_mean(value, known)}")
        return value

    @field_validator("interval", mode="before")
    @classmethod
    def _is_a_length_of_time(cls, value: Any) -> timedelta | None:
        if value is None:
            return None
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", str(value))  # M may mean months.
        unit = found and _UNITS.get(re.sub(r"(?<=\w\w\w)s$", "", found[2]) or "s")
        if not (found and unit and 1 <= (seconds := float(found[1]) * unit) <= _LONGEST_SECONDS):
            raise ValueError("give a length from a second to a year, such as 90s, 15m, 6h or 1d")
        return timedelta(seconds=seconds)

    @model_validator(mode="after")
    def _one_clock(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError('give either cron, such as "0 2 * * *", or interval, such as 6h')
        if self.interval and "timezone" in self.model_fields_set:
            raise ValueError("timezone goes with cron; an interval has none")
        return self


def promotion(**settings: Any) -> Promotion:
    try:
        return Promotion(**settings)
    except ValidationError as error:
        raise InputError(explain(error, Promotion)) from None


def check_comparable(config: Config) -> None:
    """A candidate is judged on what it was not trained on."""
    evaluation = config.evaluation
    if not config.can_evaluate:
        raise InputError("a candidate is judged by its return, which needs an env.id")
    if config.env.problems and not (evaluation.stated_holdout or evaluation.problems):
        raise InputError(
            "a candidate must be judged on problems that it was not trained on; set "
            "evaluation.holdout to a share, such as 0.2, or evaluation.problems"
        )
    if not (config.env.problems or evaluation.problems) and evaluation.final_episodes < 2:
        raise InputError("evaluation.final_episodes is 1; a comparison needs 2 or more")


def load_schedules(path: Path) -> list[Schedule]:
    """Checked, with the configs that they name. Paths of configs are made absolute."""
    content = read_yaml(path)
    content = {"schedules": content} if isinstance(content, list) else content
    entries = content.get("schedules") if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise InputError(
            f"{path} must hold `schedules:` and under it a list, each entry with name, config, "
            "and cron or interval"
        )
    if str(version := content.get("version", 1)) not in map(str, range(1, SCHEDULES_VERSION + 1)):
        raise InputError(
            f"{path} has format version {version!r}, and this rllib-lite reads 1 to "
            f"{SCHEDULES_VERSION}; correct it, or upgrade rllib-lite"
        )
    for key in content.keys() - {"version", "schedules"}:
        raise InputError(f"{path} has the key {key}; put it inside an entry of `schedules`")
    schedules: dict[str, Schedule] = {}
    for number, entry in enumerate(entries, 1):
        try:
            schedule = _checked(entry, path.absolute().parent)
            if schedules.setdefault(schedule.name.casefold(), schedule) is not schedule:
                raise InputError(f"the name {schedule.name} is taken already; give another")
        except InputError as error:
            raise InputError(f"{path}, schedule {number}: {error}") from None
    return list(schedules.values())


def _checked(entry: Any, folder: Path) -> Schedule:
    if not isinstance(entry, dict):
        raise InputError("give name, config, and cron or interval, each as `key: value`")
    try:
        schedule = Schedule.model_validate(entry)
    except ValidationError as error:
        raise InputError(explain(error, Schedule, "A schedule")) from None
    beside = folder / Path(schedule.config).expanduser()
    if beside.is_file() or beside.suffix:
        schedule = schedule.model_copy(update={"config": str(beside)})
    config = load_config(schedule.config, *schedule.overrides)
    check_comparable(config)
    for name in secret_names(config.model_dump(mode="json")):
        read_secret(name)  # Now, and not at the first tick in the middle of the night.
    return schedule
