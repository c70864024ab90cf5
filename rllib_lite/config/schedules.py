"""The settings of a retraining job, and the schedules file that says when each job runs.

A retraining job trains a candidate, compares it with the champion (the best policy so far), and
promotes it if it is better. jobs/retraining.py does that.
"""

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
_UNIT_SECONDS = {
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
    "w": 604800,
    "week": 604800,
}
_LONGEST_SECONDS = 366 * 86400
"""The longest interval: a leap year."""


class Promotion(Section):
    """How a retraining job trains its candidates, and when one replaces the champion."""

    confidence: float = Field(0.95, ge=0.5, lt=1)
    """The confidence with which the candidate must beat the champion to be promoted."""
    skip_unchanged: bool = False
    """Do nothing if config, code and data are those of the last candidate that was judged."""
    from_champion: bool = True
    """Start from the champion's weights."""
    keep_runs: int | None = Field(None, ge=1)
    """Keep the run directories of only this many latest candidates."""


class Schedule(Promotion):
    """One entry of the schedules file: a retraining job, with either a cron line or an interval."""

    name: str = Field(pattern=NAME_PATTERN)
    """The name of the job's folder inside the runs folder."""
    config: str = Field(min_length=1)
    """Give a recipe, or a file from the folder of the schedules file."""
    overrides: tuple[str, ...] = ()
    cron: str | None = None
    timezone: str = "UTC"
    interval: timedelta | None = None

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, value: str) -> str:
        if value == "UTC":
            return value
        zones = zoneinfo.available_timezones()
        if value not in zones:
            raise ValueError(f"give a name such as Europe/Berlin.{did_you_mean(value, zones)}")
        return value

    @field_validator("interval", mode="before")
    @classmethod
    def _is_a_length_of_time(cls, value: Any) -> timedelta | None:
        if value is None:
            return None
        seconds = _parse_seconds(str(value))
        if seconds is None or not 1 <= seconds <= _LONGEST_SECONDS:
            raise ValueError("give a length from a second to a year, such as 90s, 15m, 6h or 1d")
        return timedelta(seconds=seconds)

    @model_validator(mode="after")
    def _one_clock(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError('give either cron, such as "0 2 * * *", or interval, such as 6h')
        if self.interval and "timezone" in self.model_fields_set:
            raise ValueError("timezone goes with cron; an interval has none")
        return self


def _parse_seconds(text: str) -> float | None:
    """The seconds in a text such as "90", "15m" or "2 days", or None if it is no such text."""
    # Units are in lower case only, because M may mean months.
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text)
    if not match:
        return None
    # Drop a plural's s, but only after three letters, so that "ms" does not become minutes.
    unit = re.sub(r"(?<=\w\w\w)s$", "", match[2]) or "s"
    if unit not in _UNIT_SECONDS:
        return None
    return float(match[1]) * _UNIT_SECONDS[unit]


def promotion(**settings: Any) -> Promotion:
    """Build a `Promotion`, and raise an `InputError` that explains any bad setting."""
    try:
        return Promotion(**settings)
    except ValidationError as error:
        raise InputError(explain(error, Promotion)) from None


def check_comparable(config: Config) -> None:
    """Refuse a config whose candidates cannot be compared on episodes they did not train on."""
    evaluation = config.evaluation
    if config.ends_with_estimate:
        if evaluation.best_by != "return" or evaluation.lower_is_better:
            raise InputError(
                "with no environment, the candidate with the higher estimated return wins; leave "
                "evaluation.best_by and evaluation.lower_is_better out"
            )
        return
    if not config.can_evaluate:
        way_out = "an env.id or offline.estimate" if config.can_estimate else "an env.id"
        raise InputError(f"a candidate is judged by its return, which needs {way_out}")
    if config.env.problems and not (evaluation.stated_holdout or evaluation.problems):
        raise InputError(
            "a candidate must be judged on problems that it was not trained on; set "
            "evaluation.holdout to a share, such as 0.2, or evaluation.problems"
        )
    if not (config.env.problems or evaluation.problems) and evaluation.final_episodes < 2:
        raise InputError("evaluation.final_episodes is 1; a comparison needs 2 or more")


def load_schedules(path: Path) -> list[Schedule]:
    """Read a schedules file, and check each entry and the config that it names.

    The paths of the configs are made absolute.
    """
    schedules: dict[str, Schedule] = {}
    for number, entry in enumerate(_read_entries(path), 1):
        try:
            schedule = _checked(entry, path.absolute().parent)
            folded_name = schedule.name.casefold()
            if folded_name in schedules:
                raise InputError(f"the name {schedule.name} is taken already; give another")
            schedules[folded_name] = schedule
        except InputError as error:
            raise InputError(f"{path}, schedule {number}: {error}") from None
    return list(schedules.values())


def _read_entries(path: Path) -> list[Any]:
    """The unchecked entries of a schedules file, once its top level has been checked."""
    content = read_yaml(path)
    if isinstance(content, list):
        content = {"schedules": content}
    entries = content.get("schedules") if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise InputError(
            f"{path} must hold `schedules:` and under it a list, each entry with name, config, "
            "and cron or interval"
        )
    version = content.get("version", 1)
    readable_versions = [str(number) for number in range(1, SCHEDULES_VERSION + 1)]
    if str(version) not in readable_versions:
        raise InputError(
            f"{path} has format version {version!r}, and this rllib-lite reads 1 to "
            f"{SCHEDULES_VERSION}; correct it, or upgrade rllib-lite"
        )
    unknown_keys = content.keys() - {"version", "schedules"}
    if unknown_keys:
        key = next(iter(unknown_keys))
        raise InputError(f"{path} has the key {key}; put it inside an entry of `schedules`")
    return entries


def _checked(entry: Any, folder: Path) -> Schedule:
    """Validate one entry, whose config file may be relative to `folder`."""
    if not isinstance(entry, dict):
        raise InputError("give name, config, and cron or interval, each as `key: value`")
    try:
        schedule = Schedule.model_validate(entry)
    except ValidationError as error:
        raise InputError(explain(error, Schedule, "A schedule")) from None
    config_path = folder / Path(schedule.config).expanduser()
    if config_path.is_file() or config_path.suffix:  # Otherwise it may be a recipe's name.
        schedule = schedule.model_copy(update={"config": str(config_path)})
    config = load_config(schedule.config, *schedule.overrides)
    check_comparable(config)
    for name in secret_names(config.model_dump(mode="json")):
        read_secret(name)  # Now, and not at the first tick in the middle of the night.
    return schedule
