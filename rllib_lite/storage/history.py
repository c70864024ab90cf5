"""Reading a run's journal, the file of JSON lines that records all that the run has finished.

`History` replays the entries into the run's present state, for resuming, reports and the command
line. Nothing here takes a lock, so it is safe while the run goes on.
"""

from __future__ import annotations

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from rllib_lite.arguments.credentials import hide_credentials
from rllib_lite.config import Config
from rllib_lite.config.loading import stored_config
from rllib_lite.errors import DamagedFileError, InputError, in_brief
from rllib_lite.errors.redaction import redacted
from rllib_lite.migrations import JOURNAL_VERSION, current_entries
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.layout import (
    JOURNAL,
    JOURNAL_PART,
    weights_name,
)
from rllib_lite.storage.places import Location, followed, place
from rllib_lite.storage.records import (
    Checkpoint,
    Ending,
    Evaluation,
    File,
    Metrics,
    Pin,
    Progress,
    RunData,
    RunInputs,
    Summary,
    Verdict,
)
from rllib_lite.storage.records.estimates import ESTIMATED_RETURN, Estimate
from rllib_lite.storage.retention.pins import Choice, describe_yardstick, pin_reasons
from rllib_lite.storage.retention.pruning import stored_iterations

_log = logging.getLogger(__name__)
Entry = dict[str, Any]
"""One line of the journal. Its `kind` says which other keys it has."""
PROVISIONAL = "provisional"
"""The key that marks an iteration whose checkpoint was never written. No run can resume there, so
it counts only once a later iteration of its commit has been read."""
_ITERATION = re.compile(rb'"iteration": (\d+)')


def read_entries(storage: Storage, *kinds: str, since: int = 0) -> Iterator[Entry]:
    """The journal's entries of the given kinds, less those of iterations before `since`.

    They come in the current format. A line that a crash tore is passed over.
    """
    for entry in current_entries(_stored_entries(storage, {"run", *kinds}, since)):
        if entry["kind"] in kinds:
            yield entry


def _stored_entries(storage: Storage, kinds: set[str], since: int) -> Iterator[Entry]:
    """The entries of `kinds` as they are stored, before any migration."""
    # Each line starts with its kind and soon names its iteration, so few need be parsed.
    starts = tuple(f'{{"kind": "{kind}"'.encode() for kind in kinds)
    for line in _journal_lines(storage):
        if not (line.startswith(starts) and line.endswith(b"\n")):
            continue
        if since and not line.startswith(b'{"kind": "run"'):
            iteration = _ITERATION.search(line)
            if iteration and int(iteration[1]) < since:
                continue
        entry = _parsed(line)
        if entry:
            yield entry


def _journal_lines(storage: Storage) -> Iterator[bytes]:
    """All lines of the journal. One that has been in a bucket begins by naming its older parts."""
    part_lines = []
    for line in storage.lines(JOURNAL):
        if line.startswith(JOURNAL_PART):
            part_lines.append(line)
            continue
        if part_lines:
            yield from _lines_of_parts(storage, part_lines)
            part_lines = []
        yield line
    if part_lines:
        yield from _lines_of_parts(storage, part_lines)


def _lines_of_parts(storage: Storage, part_lines: list[bytes]) -> Iterator[bytes]:
    """The lines in the files that `part_lines` name."""
    try:
        files = map(File.model_validate_json, part_lines)
        for content in storage.each(storage.read, files):
            yield from content.splitlines(keepends=True)
    except (DamagedFileError, ValidationError) as error:
        raise damaged_journal(storage, in_brief(error)) from None


def _parsed(line: bytes) -> Entry | None:
    # Pydantic's parser is the faster, but refuses a path that is not valid Unicode.
    for parse in (from_json, json.loads):
        try:
            return parse(line)
        except ValueError:
            continue
    return None


def batches_since(storage: Storage, first: int, until: int) -> list[File]:
    """The batches of the iterations from `first` up to but not including `until`.

    Unlike `History`, this holds no other part of the journal in memory.
    """
    batches_by_iteration = {
        entry["iteration"]: [File(**batch) for batch in entry["progress"]["batches"]]
        for entry in read_entries(storage, "iteration", since=first)
    }
    batches = []
    for iteration in range(first, until):
        batches += batches_by_iteration[iteration]
    return batches


def damaged_journal(storage: Storage, how: str) -> InputError:
    """The error for a damaged journal. `how` is a clause that says what is wrong."""
    way_out = "give another --run-dir"
    iterations = stored_iterations(storage)
    if iterations:
        weights = storage.root / weights_name(iterations[-1])
        way_out += f" and --from {weights} to start from its weights"
    return InputError(
        f"{storage.root / JOURNAL} is damaged: {how}. Nothing was changed. Restore it from a "
        f"copy, or {way_out}"
    )


class History:
    """The state of a run, as its journal says at the moment when this object is made."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        # First, so that a run which ends during the reading is not taken for interrupted.
        self.is_live = storage.is_held()
        """Whether a process has the run open."""
        self.settings: Entry = {}
        """The latest `run` entry, with the config and the inputs. Empty if there is none."""
        self.status: Entry = {"status": "running"}
        """The latest `status` entry since then."""
        self.iterations: dict[int, Entry] = {}
        """The entries of finished iterations, in order. Iteration 0 is the first weights."""
        self.furthest = -1
        """The highest iteration that was ever finished, also if the run has gone back since."""
        self.checked_at = 0.0
        """When the last attempt began, which was just after its batches had been checked."""
        self.endings: list[Ending] = []
        """Each time that the run was reported as finished or stopped, in order."""
        self.unpinned: set[int] = set()
        """The iterations whose checkpoints the user has released for pruning."""
        self._flow_run_id: str | None = None
        self._group: list[Entry] = []
        """The provisional iterations that were read last. A crash may have torn their commit."""
        with self._readable():
            for entry in read_entries(storage, "run", "status", "iteration", "rewind", "unpin"):
                self._apply(entry)

    def _apply(self, entry: Entry) -> None:
        """Bring the state up to date with the journal's next entry."""
        self._check_version(entry["version"])
        match entry["kind"]:
            case "run":
                self.settings = entry
                self.status = {"status": "running"}
            case "status":
                self._apply_status(entry)
            case "unpin":
                self.unpinned.add(entry["iteration"])
            case "rewind":
                self._forget_from(entry["iteration"])
            case "iteration":
                self._apply_iteration(entry)

    def _apply_iteration(self, entry: Entry) -> None:
        if self._group and self._group[-1]["iteration"] >= entry["iteration"]:
            self._group = []  # A crash tore that commit, and the run has gone on from before it.
        self._group.append(entry)
        if entry.pop(PROVISIONAL, False):
            return
        for member in self._group:
            iteration = member["iteration"]
            self._forget_from(iteration)
            self.iterations[iteration] = member
            self.unpinned.discard(iteration)  # Its checkpoint has been made again.
            self.furthest = max(self.furthest, iteration)
        self._group = []

    def _apply_status(self, entry: Entry) -> None:
        self.status = entry
        if entry["status"] == "running":
            self.checked_at = entry.get("time", 0)
            self._flow_run_id = entry.get("flow_run_id")
        elif entry["status"] in ("finished", "stopped") and self.iterations and self.settings:
            self._add_ending(entry)

    def _forget_from(self, iteration: int) -> None:
        """Drop `iteration` and all later ones."""
        while self.iterations and self._last_iteration >= iteration:
            self.iterations.popitem()

    @property
    def _last_iteration(self) -> int:
        """The last finished iteration, or -1 if there is none."""
        return next(reversed(self.iterations), -1)

    def _add_ending(self, status: Entry) -> None:
        config = self.settings["config"]
        iteration = self._last_iteration
        checkpoint = self.iterations[iteration]["progress"]["checkpoint"]
        ended_early = iteration < config["iterations"]
        ending = Ending(
            iteration=iteration,
            weights_digest=checkpoint["weights_digest"],
            reason=status.get("reason"),
            met_stop_rules=config.get("stop") if ended_early else None,
            flow_run_id=self._flow_run_id,
        )
        if all(earlier.iteration != iteration for earlier in self.endings):
            self.unpinned.discard(iteration)
        self.endings.append(ending)

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        """Report an entry with missing or mistyped keys as damage to the journal."""
        try:
            yield
        except (KeyError, TypeError, AttributeError, ValidationError):
            raise damaged_journal(self.storage, "a line of it has been altered") from None

    @classmethod
    def of(cls, run_dir: Location) -> History:
        """Read the run at `run_dir`. Raises `InputError` if there is no run."""
        run_dir = place(run_dir)
        # Followed once, since a champion may be switched between two reads.
        root = followed(run_dir.absolute())
        history = cls(storage_at(root))
        if history.settings:
            return history
        if stored_iterations(history.storage):
            raise damaged_journal(history.storage, "it does not say which run this is")
        inner_runs = sorted(path.parent.name for path in root.glob(f"*/{JOURNAL}"))
        reason = f"it has no readable {JOURNAL}" if root.exists() else "it does not exist"
        if inner_runs:
            reason += f". The runs inside it are {', '.join(inner_runs[:10])}"
        raise InputError(f"{run_dir} is not a run directory: {reason}")

    def _check_version(self, version: int) -> None:
        if version > JOURNAL_VERSION:
            raise InputError(
                f"{self.storage.root} has run format version {version}, and this rllib-lite reads "
                f"up to {JOURNAL_VERSION}; upgrade rllib-lite"
            )

    @cached_property
    def config(self) -> Config:
        """The config with which the run was last opened."""
        with self._readable():
            return stored_config(self.settings["config"])

    @cached_property
    def inputs(self) -> RunInputs:
        """What the run depends on beside its config."""
        with self._readable():
            return RunInputs.model_validate(self.settings)

    @cached_property
    def has_begun(self) -> bool:
        """Whether the run has stored a batch.

        Until then it accepts any new settings, since the old ones may be why it could not begin.
        """
        stages = read_entries(self.storage, "stage")
        return self.furthest > 0 or any(entry.get("stage") == "persist" for entry in stages)

    @property
    def data(self) -> RunData:
        """The run's problems and logged steps."""
        return self.inputs.data

    def progress(self, iteration: int | None = None) -> Progress | None:
        """Where the run stood after `iteration`, by default its last."""
        if iteration is None:
            iteration = self._last_iteration
        entry = self.iterations.get(iteration)
        with self._readable():
            return Progress(**entry["progress"]) if entry else None

    @property
    def final_evaluation(self) -> Evaluation | None:
        """The evaluation that ended the run, if it has ended."""
        evaluation = self.status.get("evaluation")
        return Evaluation(**evaluation) if evaluation else None

    @cached_property
    def verdict(self) -> Verdict:
        """The verdict that ended the run. It is empty until then, and in runs of older releases."""
        with self._readable():
            return Verdict(**self.status.get("verdict", {}))

    @cached_property
    def estimate(self) -> Estimate | None:
        """The estimate from its log that ended the run, if it has ended with one."""
        estimate = self.status.get("estimate")
        with self._readable():
            return Estimate(**estimate) if estimate else None

    def metrics(self) -> list[Metrics]:
        """The metrics of each iteration, from iteration 1 on."""
        return [entry["metrics"] for iteration, entry in self.iterations.items() if iteration != 0]

    def points(self, metric: str, against: str = "env_steps") -> list[tuple[float, float]]:
        """The pairs (`against`, `metric`) of the iterations in which `metric` has a value.

        An evaluation metric begins with the score of the first weights, at 0.
        """
        lines = self.metrics()
        points: list[tuple[float, float | None]] = []
        if lines:
            points.append((0, lines[0].get(f"start_{metric}")))
        for line in lines:
            points.append((line[against] or 0, line.get(metric)))
        return [(x, y) for x, y in points if y is not None]

    @property
    def results(self) -> dict[int, Ending]:
        """The endings whose weights are still part of the run, by iteration."""
        results = {}
        for ending in self.endings:
            progress = self.progress(ending.iteration)
            if progress and progress.checkpoint.weights_digest == ending.weights_digest:
                results[ending.iteration] = ending
        return results

    @property
    def ending(self) -> Ending | None:
        """How the run ended at the iteration where it now stands, if it has ended there."""
        return self.results.get(self._last_iteration)

    def pins(self) -> list[Pin]:
        """The checkpoints that are there and that pruning keeps, in order."""
        progress = self.progress()
        if not progress:
            return []
        reasons = pin_reasons(progress, self.results, self.unpinned)
        return [
            Pin(iteration=iteration, reasons=reasons[iteration])
            for iteration in stored_iterations(self.storage)
            if iteration in reasons
        ]

    def checkpoint(self, choice: Choice = "last") -> Checkpoint:
        """The first, the best or the last checkpoint, or that of an iteration."""
        root = self.storage.root
        last = self.progress()
        if not last:
            raise InputError(f"{root} has no checkpoint yet; train it first")
        if choice == "last":
            return last.checkpoint
        if choice == "first":
            iteration = 0
        elif choice == "best":
            iteration = self._best_iteration(last)
        else:
            iteration = choice
        available = [
            number for number in stored_iterations(self.storage) if number in self.iterations
        ]
        progress = self.progress(iteration)
        if not progress or iteration not in available:
            which = f"of iteration {iteration}"
            if isinstance(choice, str):
                which += f", the {choice} one"
            raise InputError(
                f"{root} does not have the checkpoint {which}. It has those of the iterations "
                + ", ".join(map(str, available[-30:]))
            )
        return progress.checkpoint

    def _best_iteration(self, last: Progress) -> int:
        """The best by the run's present way of evaluating, or else by the latest that was used."""
        best = last.best_under(self.config.yardstick)
        if best:
            return best.iteration
        if not last.bests:
            raise InputError(
                f"{self.storage.root} holds no checkpoint that a periodic evaluation found best; "
                "take the last one"
            )
        best = last.bests[-1]
        _log.warning(
            "No checkpoint has been scored with the present evaluation settings. This is the best "
            "%s.",
            describe_yardstick(best.yardstick),
        )
        return best.iteration

    def summary(self) -> Summary:
        """The run's status and results, as `train` returns and `show` prints them."""
        progress = self.progress()
        status = self.status["status"]
        if status == "running" and not self.is_live:
            status = "interrupted"
        last_entry = self.iterations.get(self._last_iteration, {})
        last_metrics = last_entry.get("metrics") or {}

        # Until the final evaluation exists, the latest periodic one stands in for it.
        final = self.status.get("evaluation") or {}
        eval_return = None
        eval_interval = None
        eval_success = None
        if final:
            eval_return = final["mean_return"]
            eval_interval = final["return_interval"]
            eval_success = final["success_rate"]
        elif progress:
            eval_return = progress.eval_return
            eval_success = progress.eval_success

        estimate = self.estimate
        return Summary(
            status=status,
            reason=self._reason(),
            iteration=progress.iteration if progress else 0,
            iterations=self.settings["config"]["iterations"],
            env_steps=progress.env_steps if progress else 0,
            train_seconds=round(progress.train_seconds, 3) if progress else 0.0,
            eval_return=eval_return,
            eval_interval=eval_interval,
            eval_success=eval_success,
            eval_info=final.get("info", {}),
            failed_episodes=final.get("failed_episodes", 0),
            estimate=estimate.summary() if estimate else None,
            compared_with=(estimate or self.verdict).compared_with,
            compared_by=ESTIMATED_RETURN if estimate else self.verdict.figure,
            diagnosis=self.verdict.diagnosis,
            held_out_loss=last_metrics.get("held_out_loss"),
            columns=self.data.columns,
            weights_digest=progress.checkpoint.weights_digest if progress else None,
            pinned=self.pins(),
            run_dir=str(self.storage.root),
        )

    def _reason(self) -> str | None:
        """Why the run ended. The traceback of a failure may quote a credential of its config."""
        reason = self.status.get("reason")
        if not reason:
            return None
        hide_credentials(self.settings["config"])
        return redacted(reason)
