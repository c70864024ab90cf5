"""What a logger is, and what the built-in ones are told of their run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Line = Mapping[str, float | None]
"""One line of metrics.jsonl: the metrics of an iteration."""


class Logger(Protocol):
    """Receives the metrics of a run.

    The config's `loggers` names a callable that takes the run directory and returns a Logger. It is
    called each time the run starts or resumes.
    """

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Record an iteration, once it is on disk. `step` counts environment steps so far."""

    def close(self) -> None:
        """Flush and release everything. Called when the run ends, fails or is interrupted."""


@dataclass(frozen=True)
class Attempt:
    """One start or resume of a run, as a built-in logger sees it."""

    run_dir: Path
    config: Mapping[str, Any]
    earlier: Callable[[], Iterable[Line]]
    """Returns the metrics of the iterations that are done."""

    def missed(self, last: int) -> Iterator[tuple[dict[str, float], int]]:
        """The metrics and the step of each finished iteration after step `last`."""
        for line in self.earlier():
            metrics, step = numbers_of(line)
            if step > last:
                yield metrics, step

    def recall(self, name: str) -> str | None:
        """The text that this or an earlier attempt remembered under `name`, or None."""
        path = self.run_dir / "loggers" / name
        return path.read_text() if path.exists() else None

    def remember(self, name: str, text: str) -> None:
        """Store `text` in the run directory, atomically, for later attempts."""
        folder = self.run_dir / "loggers"
        folder.mkdir(exist_ok=True)
        draft = folder / f".{name}"
        draft.write_text(text)
        draft.replace(folder / name)


def numbers_of(line: Line) -> tuple[dict[str, float], int]:
    """The arguments of `Logger.log` for `line`: the metrics that have a value, and the step."""
    metrics = {name: float(value) for name, value in line.items() if value is not None}
    return metrics, int(metrics["env_steps"])
