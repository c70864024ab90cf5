"""What a logger is, and what the built-in ones are told of their run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Line = Mapping[str, float | None]
"""One of metrics.jsonl."""


class Logger(Protocol):
    """Made from the run directory, by a callable that `loggers` names, each time a run starts."""

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """An iteration is on disk. `step` is the number of environment steps so far."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Attempt:
    run_dir: Path
    config: Mapping[str, Any]
    earlier: Callable[[], Iterable[Line]]
    """Gives the lines of the iterations that are done."""

    def missed(self, last: int) -> Iterator[tuple[dict[str, float], int]]:
        """What a logger that has all steps up to `last` lacks."""
        return (own for own in map(numbers_of, self.earlier()) if own[1] > last)

    def recall(self, name: str) -> str | None:
        path = self.run_dir / "loggers" / name
        return path.read_text() if path.exists() else None

    def remember(self, name: str, text: str) -> None:
        (draft := self.run_dir / "loggers" / f".{name}").parent.mkdir(exist_ok=True)
        draft.write_text(text)
        draft.replace(draft.with_name(name))


def numbers_of(line: Line) -> tuple[dict[str, float], int]:
    """As `Logger.log` takes them."""
    numbers = {name: float(value) for name, value in line.items() if value is not None}
    return numbers, int(numbers["env_steps"])
