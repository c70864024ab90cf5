"""A column of dates and times in text, read as seconds so that its rows can be put in order."""

import contextlib
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta, timezone
from functools import cached_property

from dateutil import parser

from rllib_lite.offline.printed_numbers import UnclearCellError, read_numbers

_ZONES_BY_HOURS = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "CST MDT",
    -5: "EST CDT",
    -4: "EDT",
    0: "UTC GMT Z WET",
    1: "CET MEZ WEST BST",
    2: "CEST MESZ EET",
    3: "EEST MSK",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_ZONE_HOURS = {name: hours for hours, names in _ZONES_BY_HOURS.items() for name in names.split()}
_CLEAR_ONLY_BESIDE = {"CST": "CDT", "BST": "GMT"}
"""Names that several zones share, each with the name that shows which zone is meant."""
_NO_ZONE = "no zone"
_OFFSET = "an offset"

_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4})(?!\d)")
_SHORT_YEAR = re.compile(r"\d{1,2}[./-]\d{1,2}[./-]\d{1,2}(?!\d)")
_QUOTED = re.compile(r"(?:NP\.DATETIME64|TIMESTAMP)\('([^']*)'\)")
"""A time as NumPy or pandas print it, in upper case."""
_CLOCK = r":[\d.,]+\s*(?:[AP]M)?"
# dateutil reads UTC+2 as POSIX does, as two hours behind UTC. People mean two hours ahead.
_NAME_BEFORE_OFFSET = re.compile(rf"({_CLOCK})\s*[A-Z]{{3,5}}\s*(?=[-+]\d)")
_REMARK_AFTER_OFFSET = re.compile(rf"({_CLOCK}\s*[-+]\d\d:?\d\d)\s*(?:\(.*\)|\[.*\]|[A-Z]{{3,5}})$")


class TimeColumn:
    """Reads the cells of one column, which must agree on day and month and have comparable zones.

    Args:
        cells: Gives all the text of the column. It is called at most once, when a date such as
            11.03.2026 needs another row to show whether the day or the month comes first.
    """

    def __init__(self, cells: Callable[[], Iterable[str]]) -> None:
        self._cells = cells
        self._zones: set[str] = set()

    def seconds(self, cell: str) -> list[float]:
        """The cell's time since 1970, or its plain number. Raises ValueError for other text."""
        with contextlib.suppress(ValueError):
            return read_numbers(cell, decimal_commas=False)
        text = cell.strip().upper()
        text = _QUOTED.sub(r"\1", text)
        text = _NAME_BEFORE_OFFSET.sub(r"\1 ", text)
        text = _REMARK_AFTER_OFFSET.sub(r"\1", text)
        text = _YEAR_LAST.sub(self._iso_date, text)
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = _parse_freely(text)
        self._check_zone(moment)
        return [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]

    def _iso_date(self, date: re.Match[str]) -> str:
        first = int(date[1])
        second = int(date[2])
        if first > 12 or second > 12 or first == second:
            is_day_first = first > 12
        else:
            is_day_first = self._is_day_first()
        day = first if is_day_first else second
        month = second if is_day_first else first
        return f"{date[3]}-{month:02}-{day:02}"

    def _is_day_first(self) -> bool:
        examples = self._date_orders
        if len(examples) == 1:
            return "day first" in examples
        if examples:
            cause = f"the column has both {examples['day first']} and {examples['month first']}"
        else:
            cause = "no date in the column shows whether the day or the month comes first"
        raise UnclearCellError(f"{cause}. Give a time whose month is clear, like 2026-01-31 09:30")

    @cached_property
    def _date_orders(self) -> dict[str, str]:
        """An example of each order of day and month that some date of the column must have."""
        examples: dict[str, str] = {}
        for cell in self._cells():
            date = _YEAR_LAST.search(cell)
            if date is None:
                continue
            if int(date[1]) > 12:
                examples.setdefault("day first", date[0])
            elif int(date[2]) > 12:
                examples.setdefault("month first", date[0])
        return examples

    def _check_zone(self, moment: datetime) -> None:
        """Refuse a time that cannot be compared with those before it.

        A zone need not be known as long as the column has no other, since it shifts all alike.
        """
        zone = moment.tzname() or _NO_ZONE
        if zone.startswith(("UTC+", "UTC-")):
            zone = _OFFSET
        zones = self._zones | {zone}
        if len(zones) > 1 and not _are_comparable(zones):
            raise UnclearCellError(
                f"the column has times with {' and with '.join(sorted(zones))}, so their order "
                "is not certain. Give each its offset from UTC, like 2026-01-31 09:30+01:00"
            )
        self._zones = zones


def _are_comparable(zones: set[str]) -> bool:
    """Whether it is certain how far apart the clocks of several time zones are."""
    if _NO_ZONE in zones:
        return zones <= {_NO_ZONE, "UTC", "GMT", "Z"}
    for zone in zones - {_OFFSET}:
        if zone not in _ZONE_HOURS:
            return False
        if zone in _CLEAR_ONLY_BESIDE and _CLEAR_ONLY_BESIDE[zone] not in zones:
            return False
    return True


def _parse_freely(text: str) -> datetime:
    """Read a time that is not in ISO 8601 form, provided that its year and month are clear."""
    if not re.search(r"\d{4}", text) or _SHORT_YEAR.match(text):
        raise ValueError(text)
    moment = parser.parse(text, tzinfos=_zone)
    starts_with_year = text[:4].isdecimal()
    if not starts_with_year and moment != parser.parse(text, tzinfos=_zone, dayfirst=True):
        raise ValueError(text)
    return moment


def _zone(name: str | None, offset_seconds: int | None) -> timezone | None:
    """The time zone for what dateutil found. Left to itself, it ignores most zone names."""
    if name:
        return timezone(timedelta(hours=_ZONE_HOURS.get(name, 0)), name)
    if offset_seconds is None:
        return None
    return timezone(timedelta(seconds=offset_seconds))
